# Stay upright and in place through gusts
name: hover
