from pathlib import Path

from sparsefly.agents import load_connectome

Path("connections.csv").write_text(
    "pre_root_id,post_root_id,neuropil,syn_count,nt_type\n"
    "720575940596125868,720575940605825666,EB,3,ACH\n"
    "720575940596125868,720575940605825666,PB,4,ACH\n"
    "720575940605825666,720575940596125868,EB,2,GABA\n"
)
Path("types.csv").write_text("root_id,type\n720575940596125868,EPG\n720575940605825666,ER2\n")

ring = load_connectome("connections.csv", annotations="types.csv", min_count=5)
assert ring.counts.toarray().tolist() == [[0, 7], [0, 0]]
assert ring.types.tolist() == ["EPG", "ER2"] and ring.signs.tolist() == [1, -1]

from sparsefly.agents import PPO, make_connectome_actor, make_critic
from sparsefly.envs import make_env
from sparsefly.training import Trainer

env = make_env("hover", num_envs=8, seed=0)
actor = make_connectome_actor(env, layers=["P", "K", "O"])
for stats in Trainer(PPO(actor, make_critic(env)), env, frames_per_batch=128).iterate(256):
    print(stats.episode_return)

from sparsefly.agents import lesion, lesioned_ids, random_lesion, record_activity
from sparsefly.training import evaluate

without_outputs = lesion(actor, "O")
matched = random_lesion(actor, "O", among="K", seed=0)
assert len(lesioned_ids(matched)) == 30
for policy in (actor, without_outputs, matched):
    print(evaluate(policy, env, episodes=8).mean_return)

activity = record_activity(actor, env.rollout(20, actor, break_when_any_done=False), neurons="K")
assert activity.rates.shape == (8, 20, 100)  # [env, time, neuron], with activity.ids and .types
