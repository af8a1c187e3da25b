from vllm_plugin_lowbit.formats import StoredMatrix, format_from_config


def read(config, tensors, shape, name="model.layers.0.mlp.up_proj"):
    return format_from_config(config).read(StoredMatrix(name, *shape, dict(tensors)))
