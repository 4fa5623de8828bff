"""The native families, one file each. docs/new-family.md shows how to add one."""

from importlib import import_module

from paddle_rl.models.families.family import Family, Scales

__all__ = ["FAMILIES", "Family", "Scales", "register"]

FAMILIES: dict[str, Family] = {}  # by model_type


def register(module: str) -> None:
    """Imports a module, and makes its `FAMILY` a native one, and its `MULTIMODAL` if it has one."""
    imported = import_module(module)
    for family in imported.FAMILY, getattr(imported, "MULTIMODAL", imported.FAMILY):
        FAMILIES[family.model_type] = family


register("paddle_rl.models.families.llama")
register("paddle_rl.models.families.mistral")
register("paddle_rl.models.families.ministral")
register("paddle_rl.models.families.qwen2")
register("paddle_rl.models.families.qwen3")
register("paddle_rl.models.families.ernie4_5")
register("paddle_rl.models.families.granite")
register("paddle_rl.models.families.gemma3")
register("paddle_rl.models.families.qwen3_5")
register("paddle_rl.models.families.mixtral")
register("paddle_rl.models.families.qwen2_moe")
register("paddle_rl.models.families.qwen3_moe")
register("paddle_rl.models.families.qwen3_5_moe")
register("paddle_rl.models.families.ernie4_5_moe")
register("paddle_rl.models.families.glm4_moe")
register("paddle_rl.models.families.granitemoe")
