"""Checks of puzzles that may have many solutions. The answer is held against the rules, not against one solution."""

import math
import re
from itertools import combinations, product

from reward_models.gym.formulas import evaluate
from reward_models.gym.reading import Puzzle, from_json, integer_rows, items, mapping, matched, rows

Grid = list[list[int]]


def reaches_target(answer: str, puzzle: Puzzle) -> bool:
    """Whether the formula reaches the target, and uses each of the given numbers once.

    puzzle24 states no target, so the default is 24.
    """
    value, used = evaluate(answer)
    return value == puzzle.get("target", 24) and sorted(used) == sorted(puzzle["numbers"])


def solves_cryptarithm(answer: str, puzzle: Puzzle) -> bool:
    pairs = [matched(r"([A-Z])=([0-9])", item) for item in items(re.sub(" ?= ?", "=", answer))]
    digits = mapping([(pair[1], pair[2]) for pair in pairs])
    words = [*puzzle["words_letters"], puzzle["result_letters"]]
    if digits.keys() != set("".join(words)) or len(set(digits.values())) < len(digits):
        return False
    if not puzzle["allow_leading_zero"] and any(digits[word[0]] == "0" for word in words):
        return False
    *terms, total = (int("".join(digits[letter] for letter in word)) for word in words)
    return sum(terms) == total


def colors_graph(answer: str, puzzle: Puzzle) -> bool:
    colors, graph = from_json(answer), puzzle["puzzle"]
    return (
        isinstance(colors, dict)
        and colors.keys() == {str(vertex) for vertex in graph["vertices"]}
        and all(type(color) is int and color in graph["color_options"] for color in colors.values())
        and all(colors[str(one)] != colors[str(other)] for one, other in graph["edges"])
    )


def solves_sudoku(answer: str, puzzle: Puzzle) -> bool:
    grid = integer_rows(answer)
    if not (_fills(grid, puzzle["puzzle"]) and _is_latin_square(grid)):
        return False
    side = math.isqrt(len(grid))
    corners = product(range(0, len(grid), side), repeat=2)
    boxes = [{cell for row in grid[top : top + side] for cell in row[left : left + side]} for top, left in corners]
    return all(len(box) == len(grid) for box in boxes)


def solves_futoshiki(answer: str, puzzle: Puzzle) -> bool:
    """Whether the grid solves the puzzle.

    The inequality signs are part of the question, so the answer need not repeat them.
    """
    grid = integer_rows(re.sub(r"[<>\N{LOGICAL AND}\N{LOGICAL OR}]", " ", answer))
    return (
        _fills(grid, puzzle["puzzle"])
        and _is_latin_square(grid)
        and all((grid[a][b] < grid[c][d]) == (sign == "<") for a, b, c, d, sign in puzzle["constraints"])
    )


def solves_kakurasu(answer: str, puzzle: Puzzle) -> bool:
    grid = integer_rows(answer)
    if not _fills(grid, puzzle["puzzle"]) or any(cell not in (0, 1) for row in grid for cell in row):
        return False
    sums = [sum(place * cell for place, cell in enumerate(line, start=1)) for line in _lines(grid)]
    return sums == puzzle["row_sums"] + puzzle["col_sums"]


def solves_survo(answer: str, puzzle: Puzzle) -> bool:
    grid, given = integer_rows(answer), puzzle["puzzle"]
    if not _fills(grid, given):
        return False
    filled = [cell for y, row in enumerate(grid) for x, cell in enumerate(row) if not given[y][x]]
    return sorted(filled) == sorted(puzzle["candidate_numbers"]) and all(
        sum(line[:-1]) == line[-1] for line in _lines(grid)
    )


def places_queens(answer: str, puzzle: Puzzle) -> bool:
    board, given = rows(answer), puzzle["puzzle"]
    if [len(row) for row in board] != [len(row) for row in given] or set().union(*board) - {"Q", "_"}:
        return False
    queens = _queens(board)
    return (
        len(queens) == len(board)
        and queens >= _queens(given)
        and all(x != u and y != v and abs(x - u) != abs(y - v) for (x, y), (u, v) in combinations(queens, 2))
    )


def _queens(board: list[list[str]]) -> set[tuple[int, int]]:
    return {(x, y) for y, row in enumerate(board) for x, cell in enumerate(row) if cell == "Q"}


def _fills(grid: Grid, given: Grid) -> bool:
    """Returns whether the grid has the puzzle's shape and keeps its clues. A blank in the puzzle is 0."""
    return [len(row) for row in grid] == [len(row) for row in given] and all(
        clue in (0, grid[y][x]) for y, row in enumerate(given) for x, clue in enumerate(row)
    )


def _lines(grid: Grid) -> Grid:
    """Returns the rows, and then the columns."""
    return [*grid, *map(list, zip(*grid, strict=True))]


def _is_latin_square(grid: Grid) -> bool:
    return all(sorted(line) == list(range(1, len(grid) + 1)) for line in _lines(grid))
