"""The Lightning strategies, which delegate each call to one of the parts that ``assembly`` builds."""
