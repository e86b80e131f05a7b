# One process a device, started by multiprocessing.
defaults:
  - /dpx_schema/ddp@_here_
  - _self_

name: dpx_ddp_spawn
