"""The closed list of what a driver can offer. A cell that needs an absent feature is skipped, or not planned."""

from __future__ import annotations

# Each method that a class has is a feature of that name. name -> (arguments, what it does)
STORE_METHODS = {
    "pushpull": ("keys, values, outs", "push and pull in one call"),
    "average": ("keys, values, outs", "a pushpull that gives the mean"),
    "broadcast": ("keys, values, outs", "init and pull in one call"),
    "sparse_array": ("rows, data, shape, device", "a new row-sparse float32 buffer"),
    "row_sparse_pull": ("keys, outs, rows", "pull some rows into row-sparse buffers"),
    "set_optimizer": ("optimizer", "update on the store; `optimizer` has name, options and schedule"),
    "set_updater": ("note", "add each sum to the stored value, first calling note(sum's device, value's device)"),
    "compress": ("threshold", "turn on 2-bit compression"),
    "barrier": ("", "wait for all ranks"),
    "duplicate_messages": ("", "send each message twice from now on"),
}
TRAINER_METHODS = {
    "gradients": (
        "",
        "for each device, the mean gradients last handed to the optimizer; {} where they cannot be observed",
    ),
    "counts": ("", "for each device, each of the framework's counts of updates by name; {} where none can be observed"),
    "state": ("", "for each device, the replicated optimizer state as named arrays; {} where it has none"),
    "placement": ("", "where updates run, 'store' or 'worker', by each named piece of evidence"),
    "learning_rate": ("", "the learning rate that the framework reports for the last update"),
    "norm": ("", "the norm that it reports for the last mean gradient, before clipping"),
    "loss": ("", "the mean loss that it reports for the last window"),
    "step_again": ("window", "ask for an update with no new backward pass"),
    "set_learning_rate": ("value", "change the learning rate"),
    "set_weights": ("name, values", "assign a parameter on every device"),
    "save": ("path", "write weights and optimizer state into a folder that every rank sees"),
    "load": ("path", "read what `save` wrote"),
    "run_out": ("windows", "train as the framework does when replicas run out of batches, here empty ones"),
    "fit": ("dataset, saw, done", "train through the framework's sampler: saw(epoch, device, samples), done()"),
    "fit_and_save": ("dataset, saw, after, path", "as `fit`, saving the whole run on the way, after so many updates"),
    "fit_from": ("dataset, saw, path", "go on to the end of that run, from what `fit_and_save` wrote"),
    "evaluate": ("dataset", "the mean loss that the framework reports, through its sampler"),
}
DRIVER_METHODS = {
    "probe": ("world", "the sum of rank + 1 over the ranks, through the job that an entry point joined"),
    "leave": ("world", "shut the job down, so that it can be joined again"),
    "communicators": ("world", "the number of groups or communicators that exist"),
    "setting": ("world, name", "(its value on the single-device path, its value in this world), when left unset"),
}

# Present unless `lacks` names them.
ASSUMED = {
    "int_keys": "keys that are integers",
    "str_keys": "keys that are strings",
    "keys_by_name": "ranks that name their keys in different orders",
    "host_arrays": "pushing an array that is on the host",
    "short_lists": "a call with buffers for several of the devices, but not all",
    "accumulation": "several micro-batches to an update",
    "empty_batches": "a replica with no samples",
    "uneven_batches": "batches of different sizes",
    "common_start": "giving every replica the first one's start weights",
    "stock_classifier": "a classifier among the stock models",
    "separate_parameters": "the model of separate parameters, each with a quadratic loss",
    "sgd": "SGD, with momentum and weight decay",
}

# Present where `features` names them.
DECLARED = {
    "float16": "float16 values",
    "bfloat16": "bfloat16 values",
    "float64": "float64 values",
    "long_lists": "pushing more buffers than there are devices, or a key twice in a call",
    "refusals": "refusing an unknown key, a wrong shape and a second init",
    "dtype_refusals": "refusing a value of another dtype",
    "dead_peers": "noticing that a peer has died",
    "strict_entry": "refusing a second call of an entry point",
    "nag": "Nesterov's momentum",
    "adam": "Adam",
    "adamw": "AdamW, whose `wd` shrinks the weight by `learning_rate * wd`",
    "adamax": "Adamax",
    "ftml": "FTML",
    "rmsprop": "RMSProp",
    "adagrad": "AdaGrad",
    "factor_schedule": "a learning rate that falls by a factor",
    "linear_schedule": "a learning rate that falls linearly",
    "schedule_base": "a base learning rate given to the schedule alone, or to the optimizer alone",
    "update_on_kvstore": "a choice between updating on the store and on the workers",
    "clip_gradient": "the option clip_gradient, which limits each element",
    "multipliers": "a learning rate and a weight decay for each parameter",
    "clip_norm": "clipping by the global norm",
    "skip_nonfinite": "skipping an update whose gradient is not finite",
    "multi_precision": "float32 master weights",
    "compression": "2-bit compression in the trainer",
    "unused": "parameters that a micro-batch leaves out",
    "frozen": "frozen parameters",
    "tied": "tied parameters",
    "buffer": "buffers",
    "sparse": "row-sparse gradients with lazy updates",
    "capitals": "a kvstore name in capitals",
    "same_optimizer": "giving a used optimizer object to a new trainer",
    "shifted": "running on other device ids",
    "resize": "loading a checkpoint on another number of devices",
    "network": "a network of an embedding, gains, MLPs and a head, with the linear loss",
    "rms_norm": "a network's norm layer",
    "layer_norm": "a network's norm layer that takes the mean out, and adds a bias",
    "padding_token": "a token whose row of a network's embedding is not trained",
    "experts": "a network's routed experts",
    "counter": "a network's layer that counts its samples in a buffer",
    "shared_weights": "two of a network's inner layers that have the same weight",
    "losses": "a network's other losses, by the framework's own functions",
    "evaluation_pass": "an evaluation between a backward pass and the update",
}

# Present where the `KVStore` has them.
PARTS = {"store": "store scenarios", "trainer": "training scenarios", "stock": "stock models"}


def meaning(feature: str) -> str:
    """Put a feature into words, for the reason of a skip."""
    for methods in (STORE_METHODS, TRAINER_METHODS, DRIVER_METHODS):
        if feature in methods:
            return f"`{feature}({methods[feature][0]})`"
    return {**ASSUMED, **DECLARED, **PARTS}[feature]
