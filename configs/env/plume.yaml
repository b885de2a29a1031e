# Find the source of an odour
name: plume
