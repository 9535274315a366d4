format: 1
description: CauFed-CLIP's Table 1 and its parts, at a reduced budget. Run it in the folder that real_sites.py prepared.
seeds: [0]
methods:
  - zero-shot, fedclip, faa-clip, caufed-clip
  - {name: no causal module, method: caufed-clip, caufed-clip.causal: false}
  - {name: no L-prompt, method: caufed-clip, caufed-clip.l-prompt: 0}
  - {name: fixed prompts, method: caufed-clip, caufed-clip.learn-prompts: false}
settings: {preset: cpu, rounds: 6, local-epochs: 5, select-by: accuracy}
targets: [cartoon+photo, cartoon+art_painting]
tables:
  - title: SigLIP
    settings: {data: pacs-1120.csv}
  - title: CLIP
    settings: &on-clip {data: pacs, images-per-domain: 500, backbone: "open_clip:ViT-B-32/openai"}
  - title: CLIP, with a prompt step in each epoch
    methods: [{method: caufed-clip, caufed-clip.prompt-step: epoch}]
    settings: *on-clip
