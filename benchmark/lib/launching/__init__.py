"""From a command line to finished runs, for launch.py and ablate.py. Read the files in this order:

flags.py      The flags for the trainers are read, each with the option that it sets.
snapshots.py  The code is copied, so that the user may go on editing.
plans.py      Each arm's code and flags become a plan. For that, ask.py puts the flags to the arm's own scripts.
runs.py       A plan and a seed make a run, which has a folder and commands.
keeping.py    An earlier run in that folder is kept, continued or set aside.
training.py   The commands run as plain processes, each under guard.py.
verifying.py  What a run has recorded is held against its plan.

output.py locks the output folder, and contents.py knows files by their content. scripts.py is for the commands that
run a trainer inside their own process.
"""
