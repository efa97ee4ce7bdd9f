"""From files, hub datasets and the built-in generator to tokenised prompts, in a resumable order."""
