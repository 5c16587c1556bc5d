"""ILQL written plainly, with either Q head, over the whole vocabulary at every token. Imports nothing of ours."""

from pathlib import Path

import numpy as np
import tiny
import torch
from dense import Model, encode, new_head, outcome
from safetensors.torch import load_file


def episode(row):
    """A dialogue's tokens, the states that predict its answers' tokens, and the reward after each of those."""
    tokens, states, rewards = [], [], []
    given = (
        row["reward"] if isinstance(row["reward"], list) else [0] * (len(row["messages"]) // 2 - 1) + [row["reward"]]
    )
    for prompt, answer, reward in zip(row["messages"][::2], row["messages"][1::2], given, strict=True):
        tokens += encode(prompt)
        states += range(len(tokens) - 1, len(tokens) + len(answer))
        tokens += [*encode(answer), tiny.EOS]
        rewards += [0] * len(answer) + [reward]
    return tokens, states, rewards


@torch.no_grad()
def new_tied_heads(case, episodes):
    s, model = case["algorithm"], Model(case["model"], {}, case["optim"])
    hidden = torch.cat([model.run(tokens, hidden=True)[states] for tokens, states, _ in episodes])
    embeddings = model.output_weight[[tokens[state + 1] for tokens, states, _ in episodes for state in states]]
    heads = new_head("v", s["head_width"]) | {
        "heads.statistics.hidden_scale": hidden.square().mean(0).rsqrt(),
        "heads.statistics.embedding_mean": embeddings.mean(0),
        "heads.statistics.embedding_scale": (32 * embeddings.var(0, correction=0).sum(0, keepdim=True)).rsqrt(),
    }
    for name in (f"q{n + 1}{kind}" for n in range(s.get("q_heads", 1)) for kind in ("", "_target")):
        heads |= new_head(name, s["head_width"]) | {f"heads.{name}.direction.weight": torch.zeros(32, 32)}
    return heads


def ilql(case):
    s, size, episodes = case["algorithm"], case["batch"]["size"], list(map(episode, case["train"]))
    stored = Path(case["model"]["path"]) / "heads.safetensors"
    tied = not stored.exists()
    heads = new_tied_heads(case, episodes) if tied else load_file(stored)
    model = Model(case["model"], heads, case["optim"], head_lr=s.get("head_lr"))
    qs = [name for name in ("q1", "q2") if f"heads.{name}.output.bias" in model.heads]
    totals = np.array([sum(rewards) for *_, rewards in episodes])

    def terms(tokens, states, rewards):
        logits, head = model.run(tokens)
        v, q_values = head("v")[:, 0], [head(q) for q in qs]
        targets = torch.stack([head(f"{q}_target") for q in qs]).amin(0).detach()
        td_lambda, later = s.get("td_lambda", 1 - 1 / len(states) if tied else 0), None
        for state, reward in reversed(list(zip(states, rewards, strict=True))):
            wanted = (reward - totals.mean()) / totals.std() if later is None else reward / totals.std() + later
            later = s["gamma"] * ((1 - td_lambda) * v[state].item() + td_lambda * wanted)
            action = tokens[state + 1]
            gap = targets[state, action] - v[state]
            yield torch.stack(
                [
                    sum((q[state, action] - wanted) ** 2 for q in q_values),
                    (s["expectile"] if gap >= 0 else 1 - s["expectile"]) * gap**2,
                    sum(-q[state].log_softmax(0)[action] for q in q_values),
                    -(s["awac_beta"] * gap.detach()).exp() * logits[state].log_softmax(0)[action],
                ]
            )

    steps = []
    for step in (1, 2, 3):
        parts = torch.stack([term for e in episodes[(step - 1) * size : step * size] for term in terms(*e)]).mean(0)
        loss = parts @ torch.tensor([1, 1, s["cql_weight"], s["awac_weight"]])
        names = ("train/q_loss", "train/v_loss", "train/cql_loss", "train/awac_loss")
        steps.append(
            {name: x for name, x in zip(names, parts.tolist(), strict=True) if "cql" not in name or s["cql_weight"]}
        )
        steps[-1] |= {"train/loss": loss.item(), "train/grad_norm": model.update(loss, step)}
        moves, due = divmod(step, s["target_every"])
        for name, x in model.heads.items():
            if "_target" in name and not due:
                rate = max(s["target_rate"], 1 / moves) if tied else s["target_rate"]
                x.add_(rate * (model.heads[name.replace("_target", "")].detach() - x))

    def steer(logits, head):
        targets = torch.stack([head(f"{q}_target") for q in qs])
        return logits.log_softmax(1) + s["beta"] * ((targets.mean(0) if tied else targets.amin(0)) - head("v"))

    def kl(tokens, states, _):
        logits, head = model.run(tokens)
        steered, plain = (torch.distributions.Categorical(logits=x[states]) for x in (steer(logits, head), logits))
        return torch.distributions.kl_divergence(steered, plain)

    steps[-1]["eval/steering_kl"] = torch.cat([kl(*e) for e in episodes]).mean().item()
    completions = model.sample(list(map(encode, case["eval"])), (0, 1), case["generation"], steer)
    return outcome({"policy": model}, steps, completions)
