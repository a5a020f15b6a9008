"""What a case should reach, and whether it did."""

from dataclasses import dataclass


def speed_up(ours, name, baseline):
    """Return a baseline's time over ours, for a step if there are steps. None if either was not measured."""
    key = "step_seconds" if "step_seconds" in ours else "seconds"
    mine, theirs = ours.get("host_seconds" if name == "CPU" else key), baseline.get(key)
    return theirs / mine if mine and theirs else None


@dataclass(frozen=True)
class Target:
    seconds: float | None = None
    times: float | None = None
    """The speed-up over the fastest of those `rivals` that ran."""
    rivals: tuple[str, ...] = ()
    lower_sse: bool = False
    """Whether the answer, an SSE, must also lie below the rivals'."""
    share_of_floor: float | None = None

    def __str__(self):
        rival = self.rivals[0] if len(self.rivals) == 1 else "the best peer"
        terms = [
            self.seconds and f"{self.seconds:g} s",
            self.times and f"{self.times:g}× {rival}",
            self.lower_sse and "a lower SSE",
            self.share_of_floor and f"{self.share_of_floor:.0%} of the floor",
        ]
        return ", ".join(filter(None, terms))

    def verdict(self, case):
        """Return "met", "missed", or "unknown" where a figure is lacking."""
        if case.get("outcome") != "passed":
            return "unknown"
        peers = case.get("peers", {})
        rivals = {name: peers[name] for name in self.rivals if peers.get(name, {}).get("outcome") == "passed"}
        held = []
        if self.seconds:
            held.append(case["seconds"] <= self.seconds)
        if self.share_of_floor:
            share = case.get("share_of_floor")
            held.append(share and share >= self.share_of_floor)
        if self.times:
            ratios = [speed_up(case, name, rival) for name, rival in rivals.items()]
            held += [ratio and ratio >= self.times for ratio in ratios] or [None]
        if self.lower_sse:
            held += [rival["difference"] > 0 if "difference" in rival else None for rival in rivals.values()]
        return "missed" if False in held else "unknown" if None in held else "met"
