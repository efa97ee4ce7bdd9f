"""Building a run's rewards and applying them. Whatever a function does, each reply gets a score or a counted failure.

    building.py  turns the recipe's entries into `Reward` objects
    grader.py    scores groups with all the rewards, and sums the scores
    calls.py     makes one call of one function, under time_limits.py and process_state.py
    retries.py   finds out which replies caused a call to fail

The reward functions themselves are in the package `reward_models`. A reward of your own needs no change here: name it
in a recipe as `{type: python, function: "file.py:name"}`.

To add a built-in reward, write it in `reward_models`, add its settings to `RewardConfig` in config/schema.py, and add
it to `_function` and `_BUILT_IN` in building.py. If it checks a gold answer or only the form of a reply, also say so in
`Reward.role` and in recorded_roles.py.
"""
