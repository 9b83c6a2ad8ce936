// The models as the chat sees them.

export const modelNamed = (status, name) => status.models.find((each) => each.name === name);

/** The model whose replicas answer: for a variant, its base. */
export const baseOf = (status, name) => modelNamed(status, modelNamed(status, name)?.base ?? name);

/** Those that generate text, each with the context served now. A new one holds only once it has loaded. */
export const chatModels = (status) =>
  status.models
    .filter((each) => !each.embeds)
    .map((model) => {
      const { replicas } = (model.base && modelNamed(status, model.base)) || model;
      const served = replicas.filter((each) => each.state === "ready" && each.context).map((each) => each.context);
      return { ...model, context: served.length ? Math.min(...served) : model.context };
    });
