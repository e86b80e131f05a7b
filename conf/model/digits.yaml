_target_: lightning_dpx.demo.model
namespace: ${strategy.namespace}
width: 32
lr: 0.1
