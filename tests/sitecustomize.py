"""Every interpreter that a test starts has this folder on its path, and so runs this first."""

import gc

gc.set_threshold(50_000)  # With the default of 700, a sixth of a start goes into searching the imports for garbage.
