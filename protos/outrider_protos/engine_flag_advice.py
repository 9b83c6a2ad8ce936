"""What to do in place of llama-server's flags that a model may not set. Names are patterns."""

_PLACED = "Outrider places the layers. Steer it with --on, --gpu-only or --prefer"
_UNBUDGETED = "it changes the memory that the model takes, and placement would not know. Drop it"

ADVICE = {
    "-m --model -mu --model-url -hf -hfr -hff --hf-repo --hf-file -dr --docker-repo": (
        "give the file as the model's SOURCE"
    ),
    "--lora --lora-.*": "use --adapter",
    "-mm -mmu --mmproj --mmproj-url --no-mmproj": "use --projector",
    "--chat-template --chat-template-file": "use Outrider's own --chat-template FILE",
    "-c --ctx-size --n-ctx": "use --context, which counts for each request",
    "-np --parallel": "use --slots",
    "-ctk -ctv --cache-type-[kv]": "use --kv-type",
    "-fa --flash-attn": "flash attention is on unless you give --no-flash-attention",
    "--embeddings? --rerank(ing)? --pooling": "use Outrider's own --pooling, if the file has none",
    "-a --alias": "use Outrider's own --alias",
    "--sleep-idle-seconds": "use --idle-seconds",
    "--top-n-?sigma": "use --default top_n_sigma=N",
    "-ngl --(n-)?gpu-layers -ts --tensor-split -sm --split-mode -mg --main-gpu -dev --device "
    "-ot --override-tensor -n?cmoe --(n-)?cpu-moe -fit.? --fit.* --rpc -n?kvo --(no-)?.*-offload": (
        _PLACED
    ),
    "--swa-full -kvu --kv-unified.* -ctxcp --(ctx|swa)-checkpoints --image-m..-tokens": _UNBUDGETED,
    "-md -hfd -ngld --.*draft.* --spec-.*": "use --draft",
    "--override-kv": "placement goes by the file's header. A longer context needs only YaRN",
    "-cram --cache-ram --(no-)?cache-(prompt|idle-slots) --slot-save-path -sps "
    "--slot-prompt-similarity --(no-)?slots": "Outrider keeps the prompt caches, one for each key",
    "--context-shift --keep": "the engine would drop part of a prompt in silence",
    "--host --port --path --api-prefix --ssl-.* --(web)?ui.* -to --timeout --threads-http": (
        "an engine has no port, and clients call the proxy"
    ),
    "--api-key(-file)?": "use `outrider key add`",
    "-hft --hf-token": "set HF_TOKEN for the agents",
    "--metrics": "the proxy serves /metrics",
    "-v -lv --verbos.* --log-.*": "`outrider logs` shows the engine's log, without prompts",
    "--grammar.* -jf? --json-schema.*": "give it in the request",
    "-b?f --.*(file|path|dir) --control-vector.* --lookup-cache-.*": "it names a file on a host",
}
