"""From options to a job: every choice resolved and every input checked, before any weight is read."""

from typing import Any

import torch

from nibbletune import console, files, runs
from nibbletune.data import examples, summary
from nibbletune.data.decoding import text_or_file
from nibbletune.data.encoder import Encoder
from nibbletune.data.steps import Steps
from nibbletune.errors import UsageError
from nibbletune.model import adapter_files, adapters, selfcheck
from nibbletune.model.adapter_files import SavedAdapter
from nibbletune.model.base import Base, load_tokenizer
from nibbletune.model.loader import LazyModel
from nibbletune.model.precision import Precision, compute_dtype, dtype_name
from nibbletune.model.scorer import Part, Scorer
from nibbletune.options import TrainOptions
from nibbletune.train import memory, resolve
from nibbletune.train.plan import Plan, Planner
from nibbletune.train.sharding import Replicas, Shards
from nibbletune.train.world import World


class Job:
    """Fills in `options` as it resolves them, so that run.json records what was really used."""

    def __init__(self, options: TrainOptions, world: World) -> None:
        self.options, self.world = options, world
        self.start = SavedAdapter(options.lora_weights, options) if options.lora_weights else None
        if self.start:
            self.base = self.start.base(options.base_model if "base_model" in options.given else None)
            resolve.follow_adapter(options, self.start)
        else:
            self.base = Base(options.base_model, options)
        options.base_model = self.base.name
        options.output_dir = options.output_dir or str(runs.default_folder(options))
        resolve.fit_to_base(options, self.base, world)
        self.precision = Precision.of(options.as_dict(), compute_dtype(options, world.device))

        self.tokenizer, token_ids = self._tokenizer()
        self.encoder = Encoder(self.tokenizer, options.prompt_type, options.system_prompt)
        self.lazy = self._empty_model(token_ids)
        self.data = examples.prepare(options, self.encoder)
        if (largest := max(store.tally.largest_id for store in self.data.stores)) >= self.lazy.vocab_size:
            raise UsageError(
                f"the data has the token id {largest:,} and the model only {self.lazy.vocab_size:,} embedding rows. "
                "Use the model's own tokenizer, or add the token with --special_tokens."
            )
        summary.warn(self.data, self.encoder)
        for name in ("system_prompt", "source_max_len", "target_max_len"):
            if getattr(options, name) and self.data.rows_with("whole"):
                console.notice(f"--{name} has no effect on the rows that are trained whole.")
        if self.data.rows_with("whole") == sum(store.tally.prompt_types.total() for store in self.data.stores):
            options.system_prompt = None
        self.encoder = Encoder(self.tokenizer, self.data.prompt_type, options.system_prompt)
        self.steps = Steps(self.data.train, options)
        self.warmup_steps = resolve.warmup_steps(options, self.steps.total)
        self.parallel = Replicas()  # Until the plan says how to shard.
        needs = [
            f"--{name}"
            for name in ("val_metrics", "early_stopping_patience", "load_best_model_at_end")
            if getattr(options, name)
        ]
        if not options.do_train and not options.do_mmlu_eval:
            needs.append("--do_train False")
        if needs and not len(self.data.held_out):
            raise UsageError(f"{needs[0]} needs held-out data, and there is none. Set --val_set_size or --valid_path.")

    def facts(self) -> dict[str, Any]:
        """For run.json."""
        return {
            "options": self.options.as_dict(),
            "compute_dtype": dtype_name(self.precision.dtype),
            "prompt_type": self.encoder.prompt_type,
            "stop_token_ids": self.encoder.stop_ids(),
            "data_fingerprint": self.data.fingerprint(),
            "start_fingerprint": files.checksum(self.start.weights_path) if self.start else None,
            "training_examples": len(self.data.train),
        }

    def load(self, planner: Planner, plan: Plan) -> Scorer:
        """Read the weights, and turn on the parts of the fast path that pass the self-check."""
        options, world = self.options, self.world
        torch.set_float32_matmul_precision("high" if options.tf32 and world.device.type == "cuda" else "highest")
        if options.fsdp:
            self.parallel = Shards(self.lazy, world, planner.shards, planner.has_room_for_whole_model())
        adapters.load(self.lazy, world.devices, options.seed, then=self.parallel.shard)
        if self.start:
            adapter_files.assign(self.lazy, self.start.tensors)
        scorer = Scorer(self.lazy, world.device)
        memory.return_freed_memory()
        world.wait()
        if options.fast:
            has_room = planner.pass_tokens(plan) >= selfcheck.PACK_TOKENS
            scorer.checkpoint_layers(plan.checkpointed_layers if has_room else planner.layers)
            text_ids = self.tokenizer(selfcheck.TEXT).input_ids
            selfcheck.choose_parts(scorer, text_ids, world.any, self.parallel.recover)
        scorer.checkpoint_layers(plan.checkpointed_layers)
        console.say(console.table({"fast path": ", ".join(part for part in Part if part in scorer.parts) or "off"}))
        return scorer

    def tokenizer_to_save(self) -> Any:
        """With the trained prompt format as its chat template. Training on bare text leaves a model's own alone."""
        if self.encoder.prompt_type != "raw" or not self.tokenizer.chat_template:
            renderer = self.encoder.renderer()
            with_tools = self.data.rows_with("tools")
            self.tokenizer.chat_template = renderer.template if with_tools else renderer.template_without_tools
        return self.tokenizer

    def _tokenizer(self) -> tuple[Any, list[int]]:
        """The tokenizer, and the ids of the tokens that the user added."""
        options = self.options
        source = options.tokenizer or (self.start.tokenizer_source(self.base) if self.start else self.base.name)
        tokenizer = load_tokenizer(source, options)
        if self.start and not options.tokenizer:
            self.start.restore_template(tokenizer, self.base)
        if options.chat_template:
            tokenizer.chat_template = text_or_file(f"@{options.chat_template}")
        if options.special_tokens:
            tokenizer.add_tokens(list(options.special_tokens), special_tokens=True)
        return tokenizer, tokenizer.convert_tokens_to_ids(list(options.special_tokens))

    def _empty_model(self, token_ids: list[int]) -> LazyModel:
        options = self.options
        if self.start:
            lazy = self.start.on(self.base, self.precision)
            if max(token_ids, default=0) >= lazy.vocab_size:
                raise UsageError(
                    "--special_tokens cannot be added to an existing adapter. Export it, and train on that."
                )
            if options.do_train and (tables := [name for name in lazy.replacements if not name.endswith("bias")]):
                raise UsageError(
                    f"the adapter replaces {tables[0]} whole, which we do not train. Export it, and train on that."
                )
        else:
            stop = self.encoder.stop_ids()[0]
            if stop not in self.base.eos_ids() and stop != self.tokenizer.eos_token_id:
                token_ids = token_ids + self.encoder.template_token_ids()
                marker = self.tokenizer.convert_ids_to_tokens(stop)
                console.notice(f"this base never learnt to stop at {marker}, so the template's tokens are trained too.")
            lazy = LazyModel(self.base, self.precision, max(token_ids, default=-1) + 1)
            adapters.attach(lazy, adapters.new_config(options, lazy, sorted(set(token_ids))))
        if not options.fsdp:  # A tied pair's shards share a group with weights of the compute type.
            lazy.keep_tables_narrow()
        body = {name: lazy.shapes[name].numel() for layer in lazy.layer_names for name in lazy.units[layer]}
        share = sum(count for name, count in body.items() if lazy.is_quantized(name)) / sum(body.values())
        if options.bits < 16 and share < 0.8:
            console.notice(
                f"only {share:.0%} of the layers' weights can be quantized. A mixture's experts are no linear layers: "
                "they stay in the compute type, and get no adapter."
            )
        return lazy
