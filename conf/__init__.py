"""Hydra config groups, installed as ``lightning_dpx.conf``.

Hydra imports this package when ``pkg://lightning_dpx.conf`` is on its search path, which registers the schemas and
resolvers that the YAML files use.
"""

from lightning_dpx.cli.schema import register

register()
