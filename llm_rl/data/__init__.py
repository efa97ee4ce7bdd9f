"""From files, hub datasets and built-in generators to tokenised prompts, in an order that can be resumed.

A source goes through these modules, in this order:

    sources.py        opens it as a table of rows, with csv_files.py, json_files.py, xlsx_files.py or gym/
    columns.py        finds which columns hold the prompt, the answer, the options and so on
    row_reader.py     builds one problem from a row
    problems.py       checks every row, and keeps the usable ones
    rendering.py      applies the chat template, tokenises, and drops prompts that are too long
    held_out.py       sets the evaluation problems apart
    prompt_source.py  gives out the training prompts

To add a file format, write a function that returns the file's rows as dictionaries, and register it in sources.py. To
recognise another dataset's column names, add them to the lists at the top of columns.py.
"""
