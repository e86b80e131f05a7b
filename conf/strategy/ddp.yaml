# One process a device, started by running the script again.
defaults:
  - /dpx_schema/ddp@_here_
  - _self_

name: dpx_ddp
