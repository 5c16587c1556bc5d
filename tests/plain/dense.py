"""The algorithms written plainly on Hugging Face's models, one episode at a time. Imports nothing of ours."""

import copy
import math
import zlib

import numpy as np
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification


def encode(text):
    return [tiny.TOKENS.index(char) for char in text]


def decode(tokens):
    return "".join(tiny.TOKENS[token] for token in tokens if token not in tiny.ENDS)


def turn(role, text):
    """A control token that is spelled in the text stays text, and the tokenizer has no angle brackets."""
    return [1, *encode(f"{role}\n" + text.replace("<", "").replace(">", "")), tiny.EOS, *encode("\n")]


def noise(stream, position, lane):
    """Exponential noise from SplitMix64, in Python's integers."""
    x = (stream + ((position << 20) + lane) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return -math.log(((x >> 41) + 0.5) / 2**23)


class Model:
    """A language model with two-layer heads, and AdamW on what is not frozen."""

    def __init__(self, settings, heads, optim, language=True, head_lr=None):
        self.lm = AutoModelForCausalLM.from_pretrained(settings["path"], attn_implementation="eager").eval()
        lora, unfrozen = settings.get("lora"), settings.get("num_layers_unfrozen")
        if lora:
            import peft

            self.lm = peft.PeftModel.from_pretrained(self.lm, lora["path"], is_trainable=True).base_model.model.eval()
        elif unfrozen is not None:
            trunk = self.lm.base_model
            layers, norm = (trunk.h, trunk.ln_f) if hasattr(trunk, "h") else (trunk.layers, trunk.norm)
            trunk.requires_grad_(False)
            for module in [*layers[len(layers) - unfrozen :], norm]:
                module.requires_grad_(True)
        if settings.get("train_router") is False:
            for name, parameter in self.lm.named_parameters():
                parameter.requires_grad_(parameter.requires_grad and not name.endswith("mlp.gate.weight"))
        if not (language or self.lm.config.tie_word_embeddings):
            self.lm.lm_head.requires_grad_(False)
        self.heads = {
            name: x.clone().requires_grad_("_target" not in name and "statistics" not in name)
            for name, x in heads.items()
        }
        named = {name.replace(".default", ""): x for name, x in self.lm.named_parameters()} | self.heads
        if self.lm.config.model_type == "gpt_neox":  # whose files have another name than its modules
            named["embed_out.weight"] = named.pop("lm_head.weight")
        self.trained = {name: x for name, x in named.items() if x.requires_grad}
        groups = [
            {
                "params": [x for n, x in self.trained.items() if (x.dim() > 1, n in self.heads) == (matrix, head)],
                "peak": head_lr if head and head_lr else optim["lr"],
                "weight_decay": matrix * optim["weight_decay"],
            }
            for matrix in (True, False)
            for head in (True, False)
        ]
        self.adam, self.optim = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=optim["eps"]), optim

    @property
    def output_weight(self):
        return self.lm.get_output_embeddings().weight

    def run(self, tokens, hidden=False):
        """Logits and a function that gives a head's output, at every position."""
        output = self.lm(torch.tensor([tokens]), output_hidden_states=True)
        if hidden:
            return output.hidden_states[-1][0]

        def head(name):
            x = output.hidden_states[-1][0] * self.heads.get("heads.statistics.hidden_scale", 1)
            w = {
                key: self.heads[f"heads.{name}.{key}"]
                for key in ("hidden.weight", "hidden.bias", "output.weight", "output.bias")
            }
            values = (x @ w["hidden.weight"].T + w["hidden.bias"]).relu() @ w["output.weight"].T + w["output.bias"]
            if f"heads.{name}.direction.weight" not in self.heads:
                return values
            embeddings = self.output_weight.detach() - self.heads["heads.statistics.embedding_mean"]
            embeddings = embeddings * self.heads["heads.statistics.embedding_scale"]
            return values + x @ self.heads[f"heads.{name}.direction.weight"].T @ embeddings.T

        return output.logits[0], head

    def update(self, loss, step):
        self.adam.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(self.trained.values(), self.optim["clip"])
        for group in self.adam.param_groups:  # the cosine of a run of three steps, down to a tenth
            group["lr"] = group["peak"] * (0.1 + 0.9 * [1, 0.75, 0.25][step - 1])
        self.adam.step()
        return norm.item()

    @torch.no_grad()
    def sample(self, prompts, key, settings, steer=None):
        streams = np.random.default_rng(key).integers(-(2**63), 2**63, len(prompts)).tolist()
        replies = []
        for prompt, stream in zip(prompts, streams, strict=True):
            tokens = list(prompt)
            while len(tokens) - len(prompt) < settings["max_new_tokens"] and tokens[-1] not in tiny.ENDS:
                logits, head = self.run(tokens)
                logits = steer(logits, head)[-1] if steer else logits[-1]
                chances = (logits / settings.get("temperature", 1)).softmax(0).tolist()
                best = sorted(range(len(chances)), key=lambda token: -chances[token])[: settings.get("top_k")]
                tokens.append(max(best, key=lambda token: chances[token] / noise(stream, len(tokens) - 1, token)))
            replies.append(tokens[len(prompt) :])
        return replies


def outcome(models, steps, completions):
    """Metrics of each step; the weights and the last gradients, named as a checkpoint names them."""
    weights = {
        f"{who}/weight/{name}": x.detach() for who, m in models.items() for name, x in (m.trained | m.heads).items()
    }
    grads = {f"{who}/{name}": x.grad for who, m in models.items() for name, x in m.trained.items()}
    outputs = [decode(x) for x in completions]
    return {"steps": steps, "weights": as_stored(weights), "grads": as_stored(grads), "outputs": outputs}


def as_stored(tensors):
    """transformers stacks a layer's experts, which files have one by one. They keep a convolution as a matrix."""
    stored = {}
    for name, x in tensors.items():
        block, _, stacked = name.partition(".experts.")
        if not stacked:
            stored[name] = x.squeeze(1) if "conv1d" in name else x
        parts = {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.get(stacked, [])
        for expert, matrix in enumerate(x if parts else ()):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                stored[f"{block}.experts.{expert}.{part}.weight"] = rows
    return stored


def new_head(name, width):
    """A scalar head as it starts with the seed 0."""
    key = f"heads.{name.removesuffix('_target')}.hidden.weight"
    uniform = np.random.default_rng([0, zlib.crc32(key.encode())]).random((width, 32), np.float32)
    return {
        f"heads.{name}.hidden.weight": torch.from_numpy((2 * uniform - 1) / 32**0.5),
        f"heads.{name}.hidden.bias": torch.zeros(width),
        f"heads.{name}.output.weight": torch.zeros(1, width),
        f"heads.{name}.output.bias": torch.zeros(1),
    }


class Online:
    """The loop of an online algorithm. An episode is a dict of what is known about it."""

    def __init__(self, case):
        self.case, self.s, self.temperature = case, case["algorithm"], case["generation"]["temperature"]
        self.models = self.build()
        self.policy = self.models["policy"]
        self.reference = copy.deepcopy(self.policy)

    def build(self):
        return {"policy": Model(self.case["model"], {}, self.case["optim"])}

    def distributions(self, model, episode):
        logits = model.run(episode["prompt"] + episode["reply"])[0][len(episode["prompt"]) - 1 : -1]
        return torch.distributions.Categorical(logits=logits / self.temperature)

    def logprobs(self, model, episode):
        return self.distributions(model, episode).log_prob(torch.tensor(episode["reply"]))

    def clipped(self, episodes):
        ratio = torch.cat([(self.logprobs(self.policy, e) - e["old"]).exp() for e in episodes])
        advantages = torch.cat([e["advantages"] * e["weight"] for e in episodes])
        held = ratio.clamp(1 - self.s["clip"], 1 + self.s.get("clip_high", self.s["clip"]))
        return torch.maximum(-ratio * advantages, -held * advantages).mean()

    def sampler_weight(self, episode):
        """The model's probability over the sampler's is the mass that top-k keeps."""
        chances = self.distributions(self.policy, episode).probs
        return chances.topk(self.case["generation"].get("top_k") or chances.shape[1]).values.sum(1)

    def draw(self, batch):
        """The episodes of the rows that an on-policy run has in that step."""
        size, group, rows = self.case["batch"]["size"], self.s["group_size"], self.case["train"]
        first = (batch - 1) * size % len(rows)
        prompts = [encode(p) for p in rows[first : first + size] for _ in range(group)]
        replies = self.policy.sample(prompts, (0, 0, batch), self.case["generation"])
        rewards = (tiny.has_vowel if self.case.get("reward_fn") else tiny.vowels)(list(map(decode, replies)))
        if path := self.case.get("reward", {}).get("model"):
            judge = AutoModelForSequenceClassification.from_pretrained(path)
            chats = [[0, *turn("u", decode(p)), *turn("a", decode(x))] for p, x in zip(prompts, replies, strict=True)]
            rewards = list(np.add(rewards, [judge(torch.tensor([chat])).logits.item() for chat in chats]))
        return [{"prompt": p, "reply": x, "reward": r} for p, x, r in zip(prompts, replies, rewards, strict=True)]

    def __call__(self):
        group, steps = self.s["group_size"], []
        for step in (1, 2, 3):
            episodes = self.draw(step)
            metrics = {"rollout/reward": np.mean([e["reward"] for e in episodes])}
            metrics["rollout/length"] = np.mean([len(e["reply"]) for e in episodes])
            with torch.no_grad():
                for e in episodes:
                    e["old"], e["reference"] = self.logprobs(self.policy, e), self.logprobs(self.reference, e)
                    e["weight"] = self.sampler_weight(e)
                if self.s.get("kl_weight"):
                    metrics["rollout/kl"] = np.mean([(e["old"] - e["reference"]).sum().item() for e in episodes])
                episodes = self.prepare([episodes[n : n + group] for n in range(0, len(episodes), group)], metrics)
                entropies = [self.distributions(self.policy, e).entropy() for e in episodes if not e.get("flat")]
                metrics["rollout/entropy"] = torch.cat(entropies).mean().item()
            parts, order = (np.array_split(episodes, self.s["minibatches"]), np.random.default_rng([0, 2, step]))
            results = []
            for number in [n for _ in range(self.s["epochs"]) for n in order.permutation(len(parts))]:
                losses = self.losses(list(parts[number]))
                norms = [self.models[who].update(loss, step) for who, loss in losses.items()]
                results.append((sum(losses.values()).item(), math.hypot(*norms)))
            steps.append(metrics | dict(zip(("train/loss", "train/grad_norm"), np.mean(results, 0), strict=True)))
        completions = self.policy.sample(list(map(encode, self.case["eval"])), (0, 1), self.case["generation"])
        return outcome(self.models, steps, completions)


class PPO(Online):
    def build(self):
        self.kl_weight, self.seen = self.s["kl_weight"], []
        width, (model, optim) = self.s["head_width"], (self.case["model"], self.case["optim"])
        head = new_head("value", width)
        if self.s.get("critic") == "separate":
            return {"policy": Model(model, {}, optim), "critic": Model(model, head, optim, language=False)}
        return {"policy": Model(model, head, optim)}

    def values(self, e):
        critic = self.models.get("critic", self.policy)
        return critic.run(e["prompt"] + e["reply"])[1]("value")[len(e["prompt"]) - 1 : -1, 0]

    def prepare(self, groups, metrics):
        s, episodes = self.s, [e for group in groups for e in group]
        self.seen += [e["reward"] for e in episodes]
        for e in episodes:
            e["values"], rewards = self.values(e), -self.kl_weight * (e["old"] - e["reference"])
            rewards[-1] += np.clip(
                (e["reward"] - np.mean(self.seen)) / np.std(self.seen), -s["reward_clip"], s["reward_clip"]
            )
            errors = rewards + s["gamma"] * torch.cat([e["values"][1:], torch.zeros(1)]) - e["values"]
            discounts = (s["gamma"] * s["gae_lambda"]) ** torch.arange(len(errors))
            e["advantages"] = torch.stack([errors[t:] @ discounts[: len(errors) - t] for t in range(len(errors))])
            e["returns"] = e["advantages"] + e["values"]
        every = torch.cat([e["advantages"] for e in episodes])
        for e in episodes:
            e["advantages"] = (e["advantages"] - every.mean()) / every.std(correction=0)
        metrics["rollout/kl_weight"] = self.kl_weight
        self.kl_weight *= (
            1 + np.clip(metrics["rollout/kl"] / s["kl_target"] - 1, -0.2, 0.2) * len(episodes) / s["kl_horizon"]
        )
        return episodes

    def losses(self, episodes):
        s = self.s
        values, (old, returns) = (
            torch.cat(list(map(self.values, episodes))),
            (torch.cat([e[key] for e in episodes]) for key in ("values", "returns")),
        )
        held = old + (values - old).clamp(-s["value_clip"], s["value_clip"])
        value = s["value_weight"] * 0.5 * torch.maximum((values - returns) ** 2, (held - returns) ** 2).mean()
        entropy = torch.cat([self.distributions(self.policy, e).entropy() for e in episodes]).mean()
        policy = self.clipped(episodes) - s["entropy_weight"] * entropy
        return {"policy": policy, "critic": value} if "critic" in self.models else {"policy": policy + value}


class GRPO(Online):
    def advantage(self, reward, others):
        spread = {"group": np.std([reward, *others]), "batch": np.std(self.rewards), "none": 1}
        return (reward - np.mean([reward, *others])) / (spread[self.s.get("scale_rewards", "group")] or 1)

    def prepare(self, groups, metrics):
        self.rewards = [e["reward"] for group in groups for e in group]
        for group in groups:
            for e in group:
                e["flat"] = len({x["reward"] for x in group}) == 1 and not self.s["kl_weight"]  # for the entropy alone
                advantage = self.advantage(e["reward"], [other["reward"] for other in group if other is not e])
                e["advantages"] = torch.full((len(e["reply"]),), float(advantage))
        return [e for group in groups for e in group if e["reply"][-1] in tiny.ENDS or not self.s.get("mask_truncated")]

    def losses(self, episodes):
        gap = torch.cat([e["reference"] - self.logprobs(self.policy, e) for e in episodes])
        return {"policy": self.clipped(episodes) + self.s["kl_weight"] * (gap.exp() - gap - 1).mean()}


class RLOO(GRPO):
    def advantage(self, reward, others):
        return reward - np.mean(others)


class DAPO(GRPO):
    rows_used = 0

    def draw(self, step):
        size, group, limit = self.case["batch"]["size"], self.s["group_size"], self.case["generation"]["max_new_tokens"]
        episodes, wanted = [], size
        while wanted:
            batch, row = divmod(self.rows_used, size)
            drawn = super().draw(batch + 1)[row * group : (row + 1) * group]
            episodes, wanted = episodes + drawn, wanted - (len({e["reward"] for e in drawn}) > 1)
            self.rows_used += 1
        for e in episodes:
            e["penalty"] = max(0, len(e["reply"]) - limit + self.s["overlong_tokens"]) / self.s["overlong_tokens"]
        return episodes

    def prepare(self, groups, metrics):
        varied = [group for group in groups if len({e["reward"] for e in group}) > 1]
        return super().prepare(
            [[e | {"reward": e["reward"] - e["penalty"]} for e in group] for group in varied], metrics
        )


class DrGRPO(GRPO):
    def losses(self, episodes):
        tokens = sum(len(e["reply"]) for e in episodes)
        return {"policy": self.clipped(episodes) * tokens / len(episodes) / self.case["generation"]["max_new_tokens"]}


class GSPO(GRPO):
    def losses(self, episodes):
        terms = []
        for e in episodes:
            ratio = (self.logprobs(self.policy, e) - e["old"]).exp().prod() ** (1 / len(e["reply"]))
            held = ratio.clamp(1 - self.s["clip"], 1 + self.s["clip_high"])
            terms.append(-min(ratio * e["advantages"][0], held * e["advantages"][0]) * e["weight"].mean())
        return {"policy": torch.stack(terms).mean()}


class CISPO(GRPO):
    def losses(self, episodes):
        logprobs = torch.cat([self.logprobs(self.policy, e) for e in episodes])
        old, advantages, weights = (torch.cat([e[key] for e in episodes]) for key in ("old", "advantages", "weight"))
        ratio = (logprobs.detach() - old).exp().clamp(max=1 + self.s["clip_high"])
        return {"policy": -(ratio * weights * advantages * logprobs).mean()}


class RFT(Online):
    def prepare(self, groups, metrics):
        best = [max(group, key=lambda e: e["reward"]) for group in groups]
        return [e for e, group in zip(best, groups, strict=True) if any(x["reward"] < e["reward"] for x in group)]

    def losses(self, episodes):
        return {"policy": -torch.cat([self.logprobs(self.policy, e) for e in episodes]).mean()}
