_target_: lightning_dpx.demo.data
namespace: ${strategy.namespace}
batch_size: 64
