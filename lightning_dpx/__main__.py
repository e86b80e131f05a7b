"""``python -m lightning_dpx`` is ``dpx``, for launchers such as torchrun that want a module."""

from lightning_dpx.cli.main import main

if __name__ == "__main__":
    main()
