"""A run's problems, tokenizer and reward. Whatever keeps them from working together is found before weights load."""

from collections.abc import Sequence

from plain_rlvr import model_files, reward_pool
from plain_rlvr.console import require, say, warn
from plain_rlvr.data import overlap, problems, prompts
from plain_rlvr.data.problems import Problem, Problems
from plain_rlvr.settings import Args


class Task:
    """What is asked of the model, and how its answers are scored."""

    def __init__(self, args: Args) -> None:
        self._args = args
        self.reward = reward_pool.Pool(args.reward, args.reward_workers, args.reward_timeout)
        self.config = model_files.load_config(args.model)
        self.tokenizer = model_files.load_tokenizer(args.model)
        self.stop_ids = model_files.load_stop_ids(args.model, self.tokenizer)
        self.train = self._load(args.data, "--data") if args.data else None
        self.evaluation: dict[str, Sequence[Problem]] = {}
        for source in args.eval_data if args.eval_every else ():
            loaded = self._load(source, "--eval-data")
            require(loaded.name not in self.evaluation, f"two sets in --eval-data are called {loaded.name}; rename one")
            self.evaluation[loaded.name] = loaded.problems[: args.eval_problems]
            if self.train and (repeated := overlap.overlap(self.train, loaded)):
                warn(f"{repeated} evaluation problems of {loaded.name} also occur in the training data")

    def encode(self, problem: Problem) -> list[int]:
        """The prompt, as the model sees it."""
        return prompts.encode(problem, self.tokenizer, self._args.max_prompt_tokens)

    def decode(self, ids: list[int]) -> str:
        """A response, as the reward sees it."""
        return self.tokenizer.decode(ids[:-1] if ids[-1] in self.stop_ids else ids, skip_special_tokens=True)

    def score(self, responses: Sequence[list[int]], asked: Sequence[Problem]) -> list[reward_pool.Result]:
        """Score each response to the problem in the same place."""
        texts = [self.decode(ids) for ids in responses]
        return self.reward.score(texts, [problem.answer for problem in asked], [problem.row for problem in asked])

    def _load(self, source: str, flag: str) -> Problems:
        args = self._args
        loaded = problems.load(
            source,
            self.tokenizer,
            max_prompt_tokens=args.max_prompt_tokens,
            instruction=(self.reward.instruction or "") if args.instruction is None else args.instruction,
            prompt_key=args.prompt_key,
            answer_key=args.answer_key,
            long_prompts=args.long_prompts,
            flag=flag,
        )
        say(loaded.report)
        if unreadable := self.reward.unreadable([problem.answer for problem in loaded.problems]):
            index, reason = next(iter(unreadable.items()))
            message = (
                f"--reward {args.reward} cannot read {len(unreadable)} of the reference answers in {source}, "
                f"such as {str(loaded.problems[index].answer)[:80]!r}: {reason}"
            )
            require(len(unreadable) < len(loaded.problems), f"{message}; check --reward and --answer-key")
            warn(message)
        return loaded
