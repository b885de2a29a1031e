# The same with three senses only, which needs memory
name: plume_memory
