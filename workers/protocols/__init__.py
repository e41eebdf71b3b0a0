"""The registry of protocols: how a generator or a judge is prompted, and its output parsed.

To add one, subclass `base.ModelProtocol` in a new module here, and add a line to `PROTOCOLS`.
"""

import pkgutil
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rubricd.workers.protocols.base import ModelProtocol

# By the flag that selects it and its public name, each protocol's module and class. They are named
# and not imported, so that the command line can list them without importing `openai`.
PROTOCOLS = {
    ("generator", "rever"): "rever:ReverGenerator",
    ("generator", "plain"): "plain:PlainGenerator",
    ("generator", "general"): "general:GeneralGenerator",
    ("judge", "rever"): "rever:ReverJudge",
    ("judge", "checklist"): "checklist:ChecklistJudge",
    ("judge", "all_items"): "general:AllItemsJudge",
    ("judge", "per_item"): "general:PerItemJudge",
    ("grader", "huatuo"): "huatuo:HuatuoGrader",
    ("grader", "onepo"): "huatuo:OnepoGrader",
}


def list_protocol_names(flag: str) -> list[str]:
    return [name for protocol_flag, name in PROTOCOLS if protocol_flag == flag]


def load_protocol_class(flag: str, name: str) -> type[ModelProtocol]:
    protocol_class: type[ModelProtocol] = pkgutil.resolve_name(
        f"{__name__}.{PROTOCOLS[flag, name]}"
    )
    return protocol_class
