"""Read the user's YAML files for Hydra: in any Unicode encoding, and within limits that keep a bad file quick."""

import io
import json
import re
from pathlib import Path

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from typing_extensions import override

from lightning_dpx.errors import ConfigurationError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32


class UserFolder(FileConfigSource):
    """The folder of ``--config-dir``, as a source on Hydra's search path."""

    @staticmethod
    @override
    def scheme() -> str:
        return "dpx"

    @override
    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, f"{config_path.removesuffix('.yaml')}.yaml")
        if (size := path.stat().st_size) > MAX_BYTES:
            raise ConfigurationError(
                f"{path} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Keep data in a file that your code reads."
            )
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="replace")  # YAML tells encodings apart as JSON does.
        for number, line in enumerate(text.splitlines(), 1):
            if "\N{REPLACEMENT CHARACTER}" in line.partition("#")[0]:  # In a comment it does no harm.
                raise ConfigurationError(f"Line {number} of {path} is not UTF-8. Save the file as UTF-8.")
        stream = io.StringIO(text)
        stream.name = str(path)  # For PyYAML's messages.
        _check_yaml(stream)
        stream.seek(0)
        package = re.match(r"\s*#\s*@package\s+(\S+)", text)
        return ConfigResult(
            self.provider, self.full_path(), OmegaConf.load(stream), {"package": package and package[1]}
        )


def _check_yaml(stream: io.StringIO) -> None:
    """Refuse a file that is no mapping, or whose aliases or nesting would expand past the limits.

    It follows the parser's events, and so stops at the limit without having built anything.
    """
    values = 0
    open_nodes: list[tuple[str | None, int]] = []  # The anchor of each, and the values before it.
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(stream, yaml.SafeLoader):
        where = f"Line {event.start_mark.line + 1} of {stream.name}"
        if isinstance(event, yaml.ScalarEvent) and event.value and not open_nodes:
            raise ConfigurationError(f"{where} is plain text. Write `key: value` lines, with a space after the colon.")
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # An alias inside its own anchor would never end.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        if isinstance(event, yaml.NodeEvent):
            values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_nodes) > MAX_DEPTH:
            raise ConfigurationError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")
        if values > MAX_VALUES:
            raise ConfigurationError(
                f"{where} passes the limit of {MAX_VALUES:,} keys and values, with its aliases written out. Keep data "
                "in a file that your code reads."
            )
