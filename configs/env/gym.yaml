# Any Gymnasium task, named by env.id
name: gym
