name: Wrong result, crash or slow layer
description: Report a fault, or how the kernels fare on your machine.
body:
  - type: textarea
    id: what
    attributes:
      label: What happened
      description: What you ran, what you expected, and any warning or error in full.
    validations:
      required: true
  - type: textarea
    id: compare
    attributes:
      label: Output of `mlx-moe compare --json`
      description: >-
        It names your chip and versions, and gives each engine's error and time. If the command
        fails, paste its error.
      render: json
    validations:
      required: true
  - type: input
    id: model
    attributes:
      label: Model
      description: Its name and quantization, if the fault shows in a model.
