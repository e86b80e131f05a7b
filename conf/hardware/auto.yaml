# Whatever this machine and its launcher offer. These are the schema's defaults, and so those of any key that a profile
# leaves out. `dpx train --cfg job --resolve` shows them.
defaults:
  - /dpx_schema/hardware@_here_
