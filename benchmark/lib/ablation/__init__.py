"""From ablate.py's options to its verdicts. lib/launching trains the runs in between.

arms.py      The options become arms, and each arm gets a snapshot of its code. mistakes.py has the edits of --details.
planning.py  Each arm gets a plan, and every flag must reach a run.
curve.py     The base is also planned at other KLs.
measure.py   One yardstick samples and scores every trained policy.
figures.py   Those episodes become a few numbers for each arm and seed.
effects.py   Each arm is compared with the base's curve, and gets its verdict. tables.py and picture.py show them.

The control is `base` in this code, as it is in the output's folders and keys.
"""
