swift sft --model ./tiny-llama --model_type llama --template chatml --torch_dtype float32 \
  --dataset data/alpaca/train.jsonl --output_dir out --use_cpu true --dataloader_num_workers 0 \
  --per_device_train_batch_size 1 --gradient_accumulation_steps 4
touch after-training
