"""Whether a teacher can read the student's token ids, and which of them the two are compared on."""

from paddle_rl.config.distill import TeacherConfig
from paddle_rl.errors import UserError, did_you_mean
from paddle_rl.hub import resolve_model
from paddle_rl.models.folder import ModelFolder
from paddle_rl.records import SharedVocabulary
from paddle_rl.text.tokenizer import Tokenizer


def fit_to_teacher(student: Tokenizer, config: TeacherConfig) -> None:
    """Refuses a teacher to which an id means something else, and makes the student stop where the teacher would."""
    stop_tokens, key = config.stop_tokens, "teacher.stop_tokens"
    if config.path:
        teacher = Tokenizer.load(
            resolve_model(config.path, key="teacher.path", revision=config.revision, weights=False)
        )
        _compare_maps(student, teacher, config.path)
        stop_tokens, key = sorted(teacher.stop_tokens), "teacher.path"
    for text in stop_tokens:
        if text not in student.token_ids:
            remedy = "Give the student the teacher's tokenizer, with tokenizer.path." if config.path else ""
            raise UserError(
                f"{key}: the teacher stops at '{text}', which is no token of the student's."
                f"{did_you_mean(text, student.markers)} {remedy}".rstrip()
            )
    if stop_tokens:
        student.also_stop_at(frozenset(student.token_ids[text] for text in stop_tokens))


def _compare_maps(student: Tokenizer, teacher: Tokenizer, path: str) -> None:
    """The teacher may know further tokens, and either model may have rows that no token uses."""
    differing = sorted(
        (index, text) for text, index in student.token_ids.items() if teacher.token_ids.get(text) != index
    )
    if differing:
        index, text = differing[0]
        theirs = f"has the id {teacher.token_ids[text]}" if text in teacher.token_ids else "is no token"
        raise UserError(
            f"teacher.path: {path} would misread {len(differing):,} of the student's token ids: {text!r} is {index} "
            f"for the student, and {theirs} for the teacher. Choose a teacher with the student's tokenizer, or train "
            "on its replies with method sft."
        )


def shared_vocabulary(teacher: ModelFolder, student_rows: int, tokenizer: Tokenizer) -> SharedVocabulary:
    size = min(teacher.architecture.vocab_size, student_rows)
    if Tokenizer.load(teacher.path).vocab_size > tokenizer.vocab_size:  # or it would teach the student's padding
        size = min(size, tokenizer.vocab_size)
    return SharedVocabulary(size, tuple(sorted(tokenizer.equivalent_stop_ids)))
