name: qbisect gate
description: Fail the job if a quantized ONNX model has lost accuracy, and summarise the checks.
inputs:
  model:
    description: The float model.
    required: true
  quantized:
    description: Its quantized twin.
    required: true
  data:
    description: The samples, as --data takes them.
    required: true
  baseline:
    description: A file made by --save-baseline.
    default: ""
  reports:
    description: The folder for gate.json, gate.md, gate.xml and gate.html.
    default: qbisect-reports
  python:
    description: Python 3.11 or later. qbisect is installed into its environment.
    default: python3
runs:
  using: composite
  steps:
    - name: Install qbisect
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
      run: |
        "$PYTHON" -m pip install --quiet "$GITHUB_ACTION_PATH"
    - name: Run the gate
      shell: bash
      env:
        PYTHON: ${{ inputs.python }}
        MODEL: ${{ inputs.model }}
        QUANTIZED: ${{ inputs.quantized }}
        DATA: ${{ inputs.data }}
        BASELINE: ${{ inputs.baseline }}
        REPORTS: ${{ inputs.reports }}
      run: |
        status=0
        "$PYTHON" -m quant_bisect gate --data="$DATA" ${BASELINE:+"--baseline=$BASELINE"} \
          --json="$REPORTS/gate.json" --markdown="$REPORTS/gate.md" \
          --junit="$REPORTS/gate.xml" --html="$REPORTS/gate.html" \
          -- "$MODEL" "$QUANTIZED" || status=$?
        if [ "$status" -le 1 ]; then
          cat "$REPORTS/gate.md" >> "$GITHUB_STEP_SUMMARY"
        fi
        exit "$status"
