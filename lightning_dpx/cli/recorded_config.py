"""A config in the form that files may hold: resolved, but without any text that came from the environment."""

import os
import pickle
import re
from collections.abc import Iterator, Mapping
from typing import Any

from omegaconf import OmegaConf

_VARIABLE = re.compile(r"""oc\.env:\s*['"]?(\w+)""")
_OF_THIS_START = ("${now:", "${hydra:", "${dpx.job:")
_NEVER_SECRET = ("lr", "learning_rate", "seed", "precision")  # A resume must see that these have changed.
_SHORTEST_INSIDE = 8  # A shorter value turns up inside other text by chance.

KeyPath = tuple[Any, ...]


def leaves(tree: object, path: KeyPath = ()) -> Iterator[tuple[KeyPath, object]]:
    """Each value in nested dicts and lists, with the keys that lead to it."""
    if isinstance(tree, dict | list):
        for key, branch in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(branch, (*path, key))
    else:
        yield path, tree


def _parent(tree: Any, path: KeyPath) -> Any:
    for key in path[:-1]:
        tree = tree[key]
    return tree


class RecordedConfig:
    """A resolved config without its secrets, as YAML text.

    Each ``${oc.env:...}`` stays as it was written, also where another key quotes its value. A number or boolean
    that is decoded from a variable is a setting, and is recorded.
    """

    def __init__(self, written: object, resolved: Any) -> None:
        """``written`` and ``resolved`` are plain containers of one config. The second is changed."""
        sources = {path: text for path, text in leaves(written) if isinstance(text, str) and "${" in text}
        texts = {
            path: [value for _, value in leaves(_parent(resolved, path)[path[-1]]) if isinstance(value, str) and value]
            for path in sources
            if path[-1] not in _NEVER_SECRET
        }

        def derived_from(*resolvers: str) -> list[KeyPath]:
            own = {text for path in texts if any(each in sources[path] for each in resolvers) for text in texts[path]}
            own |= secrets.keys() if "oc.env:" in resolvers else set()
            return [path for path in texts if any(part in text for part in own for text in texts[path])]

        names = _VARIABLE.findall(" ".join(sources.values()))
        secrets = {value: f"${{oc.env:{name}}}" for name in names if (value := os.environ.get(name))}
        hidden = derived_from("oc.env:")
        self._varying = tuple(".".join(map(str, path)) + "." for path in (*hidden, *derived_from(*_OF_THIS_START)))
        # A folder's name is no secret, and a model that is loaded from its checkpoint may need it.
        self._secrets = {value: source for value, source in secrets.items() if not os.path.exists(value)}
        self._texts = {text for path in hidden for text in texts[path]} | self._secrets.keys()
        for path in hidden:
            _parent(resolved, path)[path[-1]] = sources[path]
        self.yaml = OmegaConf.to_yaml(OmegaConf.create(resolved, flags={"allow_objects": True}))

    def changes_since(self, earlier_yaml: str) -> dict[str, tuple[object, object]]:
        """The earlier and the present value of each key that differs.

        Text from the environment, the clock or the output folder may differ at each start, and does not count.
        """
        trees = (OmegaConf.to_container(OmegaConf.create(text)) for text in (earlier_yaml, self.yaml))
        old, new = ({".".join(map(str, path)): value for path, value in leaves(tree)} for tree in trees)
        keys = (key for key in old | new if not f"{key}.".startswith(self._varying))
        return {key: (old.get(key), new.get(key)) for key in keys if old.get(key) != new.get(key)}

    def without_secrets(self, value: object) -> Any:
        """Hyperparameters with ``${oc.env:NAME}`` in place of a variable's value, or of an object that holds it."""
        if not self._secrets:
            return value
        if isinstance(value, Mapping):
            return {key: self.without_secrets(item) for key, item in value.items()}
        if type(value) is list or type(value) is tuple:
            return type(value)(map(self.without_secrets, value))
        pickled = b"" if isinstance(value, str) else pickle.dumps(value)
        for secret, source in sorted(self._secrets.items(), key=lambda item: -len(item[0])):
            is_long = len(secret) >= _SHORTEST_INSIDE
            if is_long and secret.encode(errors="replace") in pickled:
                return source
            if isinstance(value, str) and (is_long or value in self._texts):
                value = value.replace(secret, source)
        return value
