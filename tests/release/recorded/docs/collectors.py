from sparsefly.agents import make_actor
from sparsefly.collectors import make_collector
from sparsefly.envs import make_env

env = make_env("CartPole-v1", num_envs=4, seed=0)
actor = make_actor(env, memory="lstm", sparsity=0.8)
collector = make_collector(env, actor, frames_per_batch=64, kind="fast")
batch = collector.collect()
assert batch.shape == (4, 16)
collector.close()

from torchrl.collectors import Collector

stock = Collector(env, actor, frames_per_batch=8, total_frames=16)
for batch in stock:
    assert batch["recurrent_state_h"].any()
    stock.update_policy_weights_()  # sends masks as well as weights
stock.shutdown()
