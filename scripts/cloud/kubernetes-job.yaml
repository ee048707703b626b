# One node with eight cards. It needs a PersistentVolumeClaim named gaudi-spec, with this project in its folder project/.
#   kubectl create secret generic huggingface --from-file=token=TOKEN_FILE
#   kubectl create -f scripts/cloud/kubernetes-job.yaml
apiVersion: batch/v1
kind: Job
metadata:
  generateName: gaudi-spec-
spec:
  backoffLimit: 0
  template:
    spec:
      restartPolicy: Never
      runtimeClassName: habana # drop this line where habana is the nodes' default runtime and has no class
      hostIPC: true # hccl uses the host's shared memory
      containers:
        - name: gaudi-spec
          # The release must be that of the nodes' driver. For upstream's torch, take pytorch-upstream-installer.
          image: vault.habana.ai/gaudi-docker/1.24.1/ubuntu24.04/habanalabs/pytorch-installer-2.11.0:latest
          command: [/storage/project/scripts/cloud/entry.sh, scripts/run_eight_cards.sh]
          args: # for run_generation.py, one item each
            - --model_name_or_path
            - meta-llama/Llama-3.1-70B-Instruct
            - --assistant_model
            - meta-llama/Llama-3.2-1B-Instruct
          env:
            - name: GAUDI_SPEC_STORAGE
              value: /storage
            - name: CARDS # as many as the limit below
              value: "8"
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: huggingface, key: token, optional: true}
          securityContext:
            capabilities:
              add: [SYS_NICE]
          resources:
            limits:
              habana.ai/gaudi: 8
              memory: 409Gi
              hugepages-2Mi: 95000Mi
          volumeMounts:
            - {name: storage, mountPath: /storage}
      volumes:
        - name: storage
          persistentVolumeClaim: {claimName: gaudi-spec}
