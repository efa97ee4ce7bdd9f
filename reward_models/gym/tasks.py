"""The tasks on offer, each with its check. A task that is not listed here cannot be trained on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from reward_models.gym import constraints, moves, numbers, texts
from reward_models.gym.reading import Puzzle


@dataclass(frozen=True)
class Task:
    """How one task of reasoning-gym is scored.

    `check(answer, puzzle)` returns whether the answer is right, or raises `Unreadable`.
    """

    check: Callable[[str, Puzzle], bool]
    facts: tuple[str, ...] = ()
    """The keys of reasoning-gym's metadata that the check reads."""
    is_short: bool = False
    """Whether the answer is one number or word, and so can be picked out of a sentence."""


def _each(task: Task, names: str) -> dict[str, Task]:
    return dict.fromkeys(names.split(), task)


def _counted_in(unit: str) -> Task:
    return Task(partial(numbers.same_count, unit), is_short=True)


TASKS = {
    **_each(
        Task(numbers.same_number, is_short=True),
        """aiw basic_arithmetic binary_alternation chain_sum circuit_logic count_bits count_primes decimal_arithmetic
        decimal_chain_sum dice fraction_simplification gcd gsm_symbolic largest_island lcm number_format
        number_sequence products self_reference""",
    ),
    **_each(
        Task(texts.same_in_any_case, is_short=True),
        """acre base_conversion calendar_arithmetic color_cube_rotation course_schedule family_relationships
        figlet_font game_of_life_halting isomorphic_strings mahjong_puzzle needle_haystack ransom_note spell_backward
        tsumego zebra_puzzles""",
    ),
    **_each(Task(texts.same_in_any_case), "caesar_cipher letter_jumble sentence_reordering"),
    **_each(Task(texts.same_text), "ab bf emoji_mystery modulo_grid string_insertion string_manipulation"),
    **_each(
        Task(texts.same_list),
        """arc_1d list_functions path_star spiral_matrix string_splitting string_synthesis word_sequence_reversal
        word_sorting""",
    ),
    **_each(Task(texts.same_grid), "arc_agi binary_matrix game_of_life manipulate_matrix rearc rotate_matrix"),
    **_each(Task(numbers.same_numbers), "number_filtering number_sorting"),
    **_each(Task(constraints.solves_sudoku, ("puzzle",)), "mini_sudoku sudoku"),
    "leg_counting": _counted_in("legs?"),
    "letter_counting": _counted_in("times?"),
    "maze": _counted_in("steps?"),
    "rectangle_count": _counted_in("rectangles?"),
    "rotten_oranges": _counted_in("minutes?"),
    "simple_geometry": _counted_in("°|degrees"),
    "advanced_geometry": Task(numbers.same_measure, ("angle_ABC_degrees",)),
    "bitwise_arithmetic": Task(numbers.same_hexadecimal),
    "coin_flip": Task(numbers.same_probability, ("rational",), is_short=True),
    "complex_arithmetic": Task(numbers.same_complex_number),
    "polynomial_equations": Task(numbers.same_roots),
    "polynomial_multiplication": Task(numbers.same_polynomial),
    "pool_matrix": Task(numbers.same_pooled_matrix, ("solution",)),
    "power_function": Task(numbers.same_to_three_digits, is_short=True),
    "prime_factorization": Task(numbers.same_factors, ("factors",)),
    "simple_equations": Task(numbers.solves_equation, ("variable",), is_short=True),
    "simple_integration": Task(numbers.same_antiderivative),
    "group_anagrams": Task(texts.same_groups),
    "knights_knaves": Task(texts.same_roles),
    "palindrome_generation": Task(texts.is_palindrome, ("letters",)),
    "palindrome_partitioning": Task(texts.same_partitions),
    "time_intervals": Task(texts.same_duration),
    "word_ladder": Task(texts.is_word_ladder, ("start_word", "end_word")),
    "countdown": Task(constraints.reaches_target, ("numbers", "target")),
    "cryptarithm": Task(constraints.solves_cryptarithm, ("words_letters", "result_letters", "allow_leading_zero")),
    "futoshiki": Task(constraints.solves_futoshiki, ("puzzle", "constraints")),
    "graph_color": Task(constraints.colors_graph, ("puzzle",)),
    "kakurasu": Task(constraints.solves_kakurasu, ("puzzle", "row_sums", "col_sums")),
    "n_queens": Task(constraints.places_queens, ("puzzle",)),
    "puzzle24": Task(constraints.reaches_target, ("numbers",)),
    "survo": Task(constraints.solves_survo, ("puzzle", "candidate_numbers")),
    "jugs": Task(moves.fills_a_jug, ("puzzle",)),
    "knight_swap": Task(moves.swaps_knights, ("pieces", "start_turn", "is_possible")),
    "quantum_lock": Task(
        moves.opens_lock, ("buttons", "initial_value", "initial_state", "target_value", "solution_path")
    ),
    "rubiks_cube": Task(moves.solves_cube, ("cube_size", "scramble_moves")),
    "shortest_path": Task(moves.is_shortest_path, ("matrix",)),
    "sokoban": Task(moves.solves_sokoban, ("gamestr",)),
    "tower_of_hanoi": Task(moves.moves_tower, ("num_disks", "num_pegs", "start_peg", "target_peg")),
}

REFUSED = {
    "boxnet": "it comes with no solution on which a check could be tested",
    "codeio": "it runs programs to make its problems, and a predicted input can be checked only by running one",
    "composite": "it only mixes other tasks, which a list of sources with weights does too",
    "intermediate_integration": "its answers can be compared only by a computer algebra system, which runs the reply",
    "propositional_logic": "any true conclusion is right, so repeating a premise would always pay",
    "rush_hour": "it comes with no solution on which a check could be tested",
    "syllogism": "it calls some invalid syllogisms valid, so wrong answers would pay",
}
"""The reason for each of the other tasks of reasoning-gym 0.1.25."""
