"""How each family of operations runs on a rank's own rows.

Whether a rule applies depends on global shapes alone, so all ranks and all device counts decide alike.
"""
