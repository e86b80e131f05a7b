# One process, with a thread a device.
defaults:
  - /dpx_schema/dp@_here_
  - _self_

name: dpx_dp
