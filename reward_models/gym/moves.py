"""Checks of answers that are sequences of moves. Every move must be legal, and the last must leave the goal reached."""

import re

from reward_models.gym.reading import Puzzle, from_json, items, matched, strings

_STEPS = {"U": (0, -1), "D": (0, 1), "L": (-1, 0), "R": (1, 0)}
_MAX_CUBE_MOVES = 1000
_MAX_CUBE_SIZE = 7  # reasoning-gym's own limit


def fills_a_jug(answer: str, puzzle: Puzzle) -> bool:
    capacity = {chr(ord("A") + index): litres for index, litres in enumerate(puzzle["puzzle"]["jug_capacities"])}
    water, jug = dict.fromkeys(capacity, 0), f"([{''.join(capacity)}])"
    for move in strings(from_json(answer)):
        filled, emptied, source, target = matched(f"fill {jug}|empty {jug}|pour {jug} ?-> ?{jug}", move).groups()
        if filled:
            water[filled] = capacity[filled]
        elif emptied:
            water[emptied] = 0
        else:
            poured = min(water[source], capacity[target] - water[target])
            water[source] -= poured
            water[target] += poured
    return puzzle["puzzle"]["target"] in water.values()


def moves_tower(answer: str, puzzle: Puzzle) -> bool:
    """Whether the moves solve the Tower of Hanoi.

    Any legal solution is right, because the question does not ask for the fewest moves.
    """
    pegs: dict[int, list[int]] = {peg: [] for peg in range(1, puzzle["num_pegs"] + 1)}
    pegs[puzzle["start_peg"]] = list(range(puzzle["num_disks"], 0, -1))
    for line in filter(None, map(str.strip, answer.lower().splitlines())):
        move = matched(r"move disk ([0-9]{1,3}) from peg ([0-9]{1,3}) to peg ([0-9]{1,3})\.?", line)
        disk, source, target = map(int, move.groups())
        if pegs.get(source, [])[-1:] != [disk] or target not in pegs or min(pegs[target], default=disk + 1) <= disk:
            return False
        pegs[target].append(pegs[source].pop())
    return len(pegs[puzzle["target_peg"]]) == puzzle["num_disks"]


def swaps_knights(answer: str, puzzle: Puzzle) -> bool:
    if not puzzle["is_possible"]:
        return answer.lower() == "no"
    other = {"w": "B", "B": "w"}
    start = {square: color for square, color in puzzle["pieces"].items() if color}
    knights, turn = dict(start), puzzle["start_turn"]
    for move in strings(from_json(answer)):
        color, source, target = matched(r"(\w), ?(\w+), ?(\w+)", move).groups()
        is_free = target in puzzle["pieces"] and target not in knights
        if color != turn or knights.get(source) != color or not is_free or not is_knights_move(source, target):
            return False
        knights[target] = knights.pop(source)
        turn = other[turn]
    return knights == {square: other[color] for square, color in start.items()}


def is_knights_move(source: str, target: str) -> bool:
    """Returns whether a knight can move between two squares, such as A1 and B3."""
    return abs((ord(source[0]) - ord(target[0])) * (int(source[1:]) - int(target[1:]))) == 2


def opens_lock(answer: str, puzzle: Puzzle) -> bool:
    buttons = {button["name"]: button for button in puzzle["buttons"]}
    presses = items(re.sub("→|->", " ", answer).strip())
    if len(presses) > len(puzzle["solution_path"]) or not buttons.keys() >= set(presses):
        return False
    value, light = puzzle["initial_value"], puzzle["initial_state"]
    for button in (buttons[name] for name in presses):
        if button["active_state"] not in (light, "any"):
            return False
        amount = button["value"]
        value = {"add": value + amount, "subtract": value - amount, "multiply": value * amount}[button["type"]]
        light = "green" if light == "red" else "red"
    return value == puzzle["target_value"]


def is_shortest_path(answer: str, puzzle: Puzzle) -> bool:
    if puzzle["answer"] == "infeasible":
        return answer.lower() == "infeasible"
    cells, steps = _cells(puzzle["matrix"]), items(answer.upper())
    ((x, y),) = (place for place, cell in cells.items() if cell == "*")
    for step in steps:
        dx, dy = _STEPS[matched("UP|DOWN|LEFT|RIGHT", step)[0][0]]
        x, y = x + dx, y + dy
        if cells.get((x, y), "X") == "X":
            return False
    return cells[x, y] == "#" and len(steps) <= len(puzzle["answer"].split())


def solves_sokoban(answer: str, puzzle: Puzzle) -> bool:
    cells = _cells([line.split() for line in puzzle["gamestr"].splitlines()])
    floor, boxes, goals, ((x, y),) = (
        {place for place, cell in cells.items() if cell in symbols} for symbols in ("*%@X$-", "@$", "%X$", "*%")
    )
    for step in matched("[UDLR]+", "".join(items(answer.upper())))[0]:
        dx, dy = _STEPS[step]
        x, y = x + dx, y + dy
        if (x, y) not in floor:
            return False
        if (x, y) in boxes:
            if (behind := (x + dx, y + dy)) not in floor or behind in boxes:
                return False
            boxes ^= {(x, y), behind}
    return boxes <= goals


def solves_cube(answer: str, puzzle: Puzzle) -> bool:
    from magiccube.cube import Cube  # installed with reasoning-gym

    size, turns = min(puzzle["cube_size"], _MAX_CUBE_SIZE), items(answer)
    if len(turns) > _MAX_CUBE_MOVES:
        return False
    for turn in turns:
        matched(rf"[1-{size}]?[UDLRFB]w?['2]?", turn)
    cube = Cube(size)
    cube.rotate(" ".join([puzzle["scramble_moves"], *turns]))
    return bool(cube.is_done())


def _cells(grid: list[list[str]]) -> dict[tuple[int, int], str]:
    return {(x, y): cell for y, row in enumerate(grid) for x, cell in enumerate(row)}
