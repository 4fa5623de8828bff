"""Render conversations with transformers: argv is a JSON file of jobs, and the file for the results."""

import json
import sys
from pathlib import Path

from transformers import PreTrainedTokenizerFast


def render(tokenizer, messages, generates, arguments):
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=generates, **arguments)
    except Exception:
        return None


results = {}
for folder, jobs in json.loads(Path(sys.argv[1]).read_text()).items():
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    results[folder] = [render(tokenizer, *job) for job in jobs]
Path(sys.argv[2]).write_text(json.dumps(results))
