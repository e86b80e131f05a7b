"""All that knows Lightning's private parts. tests/adapter/test_private_names.py pins them."""
