"""Actors play CartPole and feed a learner. One is killed in mid-game and replaced, and training carries on.

    python examples/cartpole.py

The group is dynamic, so each round uses whichever actors are alive. The learner runs PPO. The exit status is 0
once the last 100 episodes reach gymnasium's threshold for a solved task, with every actor back at work.
"""

import multiprocessing
import os
import socket
import sys
import threading
from collections import deque
from multiprocessing.process import BaseProcess
from statistics import mean

import gymnasium
import torch
from torch import Tensor, nn

from farcall import rpc

TASK = "CartPole-v1"
ACTOR_RANKS = {"actor1": 1, "actor2": 2, "actor3": 3}
VICTIM, FATAL_ROUND = "actor2", 5
MAX_ROUNDS = 150
STEPS_PER_CALL = 800
DISCOUNT, TRACE_DECAY, CLIP = 0.98, 0.9, 0.2

Episode = tuple[Tensor, Tensor]  # each state, the final one too, and the action taken in all but that one
dismissed = threading.Event()


def play(policy: nn.Module, seed: int) -> list[tuple[Episode, bool]]:
    """On an actor: play whole episodes. Each comes with whether the pole fell, rather than time ran out."""
    environment, dice = gymnasium.make(TASK), torch.Generator().manual_seed(seed)
    environment.reset(seed=seed)
    played, steps = [], 0
    with torch.no_grad():
        while steps < STEPS_PER_CALL:
            states, actions = [torch.from_numpy(environment.reset()[0])], []
            fell = out_of_time = False
            while not (fell or out_of_time):
                actions.append(torch.multinomial(policy(states[-1]).softmax(dim=0), 1, generator=dice).item())
                state, _, fell, out_of_time, _ = environment.step(actions[-1])
                states.append(torch.from_numpy(state))
            played.append(((torch.stack(states), torch.tensor(actions)), fell))
            steps += len(actions)
    return played


def dismiss() -> None:
    dismissed.set()


def run_actor(name: str) -> None:
    def leave_with_the_learner(event) -> None:
        if event.worker.name == "learner" and event.kind != "joined":
            dismiss()

    torch.set_num_threads(1)
    rpc.init_rpc(name, rank=ACTOR_RANKS[name], world_size=None)
    rpc.on_membership_change(leave_with_the_learner)
    dismissed.wait()
    rpc.shutdown()


class Crew:
    """The actors' processes. One that is lost is started again, and takes back its name."""

    def __init__(self) -> None:
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(["gymnasium", "farcall.rpc"])
        self.processes: dict[str, BaseProcess] = {}
        self.changed = threading.Condition()
        rpc.on_membership_change(self.on_change)
        for name in ACTOR_RANKS:
            self.start(name)

    def start(self, name: str) -> None:
        self.processes[name] = self.context.Process(target=run_actor, args=(name,), daemon=True)
        self.processes[name].start()

    def on_change(self, event) -> None:
        print(f"{event.worker.name} {event.kind}", flush=True)
        if event.kind == "lost":
            self.start(event.worker.name)
        with self.changed:
            self.changed.notify_all()

    def alive(self) -> list[rpc.WorkerInfo]:
        return [worker for worker in rpc.get_worker_infos() if worker.name in ACTOR_RANKS]

    def wait_until_complete(self) -> None:
        with self.changed:
            if not self.changed.wait_for(lambda: len(self.alive()) == len(ACTOR_RANKS), timeout=120):
                raise TimeoutError(f"of {list(ACTOR_RANKS)}, only {self.alive()} have joined")

    def dismiss(self) -> None:
        self.wait_until_complete()
        for actor in self.alive():
            rpc.rpc_sync(actor, dismiss)
        for process in self.processes.values():
            process.join()


class Learner:
    """Proximal policy optimization with generalized advantage estimation."""

    def __init__(self) -> None:
        self.policy = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2))
        self.critic = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
        self.optimizer = torch.optim.Adam([*self.policy.parameters(), *self.critic.parameters()], lr=0.003)

    def log_probabilities(self, states: Tensor, actions: Tensor) -> Tensor:
        return -nn.functional.cross_entropy(self.policy(states), actions, reduction="none")

    def advantages(self, states: Tensor, fell: bool) -> Tensor:
        values = self.critic(states).squeeze(1)
        if fell:
            values[-1] = 0
        reward = 1 - DISCOUNT  # the task's 1 for each step, scaled so that values lie between 0 and 1
        trace, backwards = 0.0, []
        for surprise in reversed((reward + DISCOUNT * values[1:] - values[:-1]).tolist()):
            trace = surprise + DISCOUNT * TRACE_DECAY * trace
            backwards.append(trace)
        return torch.tensor(backwards[::-1])

    def learn(self, played: list[tuple[Episode, bool]]) -> None:
        with torch.no_grad():
            states = torch.cat([states[:-1] for (states, _), _ in played])
            actions = torch.cat([actions for (_, actions), _ in played])
            advantages = torch.cat([self.advantages(states, fell) for (states, _), fell in played])
            returns = advantages + self.critic(states).squeeze(1)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
            before = self.log_probabilities(states, actions)
        for _ in range(8):
            for batch in torch.randperm(len(states)).split(512):
                ratio = (self.log_probabilities(states[batch], actions[batch]) - before[batch]).exp()
                gain = torch.min(ratio * advantages[batch], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[batch])
                misjudgement = (self.critic(states[batch]).squeeze(1) - returns[batch]).square()
                self.optimizer.zero_grad()
                (misjudgement - gain).mean().backward()
                self.optimizer.step()


def train(crew: Crew) -> bool:
    learner, scores = Learner(), deque(maxlen=100)
    for round_ in range(1, MAX_ROUNDS + 1):
        games = [rpc.rpc_async(actor, play, args=(learner.policy, 100 * round_ + actor.id)) for actor in crew.alive()]
        if round_ == FATAL_ROUND:
            print(f"killing {VICTIM}", flush=True)
            crew.processes[VICTIM].kill()
        results = []
        for game in games:
            try:
                results.append(game.wait())
            except rpc.WorkerLostError as error:
                print(f"no episodes from {error.worker}: {error.cause}", flush=True)
        played = [episode for result in results for episode in result]
        scores.extend(len(actions) for (_, actions), _ in played)
        print(f"round {round_:3}  {len(results)} actors  mean score {mean(scores):5.1f}", flush=True)
        solved = len(scores) == scores.maxlen and mean(scores) >= gymnasium.spec(TASK).reward_threshold
        if solved and len(results) == len(ACTOR_RANKS):
            return True
        learner.learn(played)
    return False


def main() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(probe.getsockname()[1]))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rpc.init_rpc("learner", rank=0, world_size=None)
    crew = Crew()
    crew.wait_until_complete()
    solved = train(crew)
    print(f"{TASK} solved" if solved else f"{TASK} is unsolved after {MAX_ROUNDS} rounds", flush=True)
    crew.dismiss()
    rpc.shutdown()
    return 0 if solved else 1


if __name__ == "__main__":
    sys.exit(main())
