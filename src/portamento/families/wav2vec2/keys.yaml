# Settings that change no result at inference. Each word is a pattern for a whole key. A key that is neither here
# nor read by the code is reported as unknown.

transformers config: >-
  .*dropout.* layerdrop mask_.* no_mask_.* apply_spec_augment ctc_loss_reduction ctc_zero_infinity initializer_range
  gradient_checkpointing num_codevector.* (proj_)?codevector_dim contrastive_logits_temperature num_negatives
  diversity_loss_weight classifier_proj_size tdnn_.* xvector_output_dim num_ctc_classes num_feat_extract_layers
  add_adapter adapter_(kernel_size|stride|attn_dim) num_adapter_layers output_hidden_size use_weighted_layer_sum
  conv_pos_batch_norm feat_proj_layer_norm num_buckets max_bucket_distance freeze_feat_extract_train replace_prob
  _name_or_path _commit_hash transformers_version _?attn_implementation.* use_bfloat16 torchscript return_dict
  output_(hidden_states|attentions|scores) chunk_size_feed_forward is_(encoder_)?decoder is_causal add_cross_attention
  cross_attention_hidden_size tie_.* pruned_heads finetuning_task task_specific_params problem_type prefix use_cache
  tf_legacy_loss _?num_labels label2id id2label vocab_size .*_token_id tokenizer_class processor_class
  quantization_config (max|min)_length do_sample early_stopping num_beam.* diversity_penalty temperature top_[kp]
  typical_p (repetition|length|exponential_decay_length)_penalty .*no_repeat_ngram_size bad_words_ids
  num_return_sequences return_dict_in_generate remove_invalid_values .*suppress_tokens

transformers preprocessor: >-
  _?processor_class

transformers tokenizer: >-
  processor_class name_or_path .*_file backend is_local local_files_only model_max_length max_len return_attention_mask
  do_normalize special_tokens_pattern

torchaudio: >-
  encoder_.*dropout encoder_layer_drop

# required_seq_len_multiple pads with masked frames. The Conformer's and the adapters' own keys count only with
# tensors that are refused.
fairseq model: >-
  .*dropout.* .*layerdrop drop_path (no_|apply_|zero_|inverse_)?mask(_.*)? require_same_masks skip_(masked|nomask)
  final_dim untie_final_proj logit_temp target_glu feature_grad_mult quantize_targets same_quantizer quantizer_.*
  latent_.* .*negatives.* label_rate max_positions required_seq_len_multiple depthwise_conv_kernel_size attn_type
  pos_enc_type adp_.* (checkpoint|offload)_activations min_params_to_wrap w2v_(path|args) no_pretrained_weights
  freeze_(finetune_updates|regex) update_alibi load_ema layer_decay ddp_backend fp16 data

fairseq task: >-
  data label_dir label_rate fine_tuning single_target random_crop pad_audio enable_padding (max|min)_(sample|keep)_size
  multi_corpus_.* binarized_dataset num_batch_buckets tpu text_compression_level rebuild_batches precompute_mask.*
  inferred_w2v_config post_save_script subsample seed eval_.* target_dictionary shuffle

# Before Hydra, one flat `args` held the trainer's flags too.
fairseq trainer: >-
  no_progress_bar log_.* aim_.* tensorboard_logdir wandb_project azureml_logging cpu (memory_efficient_)?(fp|bf)16.*
  amp(_.*)? .*loss_scale on_cpu_convert_precision user_dir empty_cache_freq all_gather_list_size model_parallel_size
  quantization_config_path profile reset_.* suppress_crashes .*plasma.* distributed_.* device_id ddp_.* bucket_cap_mb
  fix_batches_to_gpus find_unused_parameters gradient_as_bucket_view fast_stat_sync heartbeat_timeout broadcast_buffers
  slowmo_.* localsgd_frequency nprocs_per_node pipeline_.* zero_sharding num_workers skip_invalid_size_inputs_valid_test
  max_(tokens|sentences|valid).* batch_size.* required_batch_size_multiple dataset_impl data_buffer_size .*_subsets?
  validate_.* fixed_validation_seed disable_validation curriculum num_shards shard_id max_(epoch|update)
  stop_(time_hours|min_lr) clip_norm sentence_avg update_freq (min_|final_|init_|end_)?lr(_.*)? end_learning_rate
  use_bmuf save_.* restore_file finetune_from_model optimizer(_.*)? keep_.* no_save.* no_(epoch|last)_checkpoints
  .*best_checkpoint_metric patience checkpoint_.* criterion task tokenizer bpe scoring adam_.* use_old_adam weight_decay
  force_anneal warmup_.* (hold|decay)_steps phase_ratio power total_num_update infonce loss_weights zero_infinity wer_.*
  remove_bpe no_seed_provided (eos|pad|unk|bos) pred_(no)?mask(ed)?_weight
