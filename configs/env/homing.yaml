# Return to an unmarked start
name: homing
