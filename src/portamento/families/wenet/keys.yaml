# The keys of WeNet's and PaddleSpeech's configs, outside the network's own sections, which are in options.py.

# Read into the model. Each target says them again in its own words.
used: [input_dim, output_dim, vocab_size, model, encoder, encoder_conf, decoder, decoder_conf, model_conf, ctc,
  ctc_conf, cmvn, cmvn_conf, cmvn_file, cmvn_file_type, is_json_cmvn, tokenizer, tokenizer_conf, unit_type,
  vocab_filepath, spm_model_prefix, dataset_conf, collate_conf, raw_wav, preprocess_config, spectrum_type, feat_dim,
  stride_ms, window_ms, resample_rate, target_sample_rate, portamento]

# Of training, and carried into either library.
training: [accum_grad, grad_clip, max_epoch, log_interval, optim, optim_conf, scheduler, scheduler_conf]

# Of training or of the search, and carried only into the library that reads them.
only_in:
  wenet: [dataset, dtype, epoch, init_infos, is_distributed, lora_conf, model_dir, rank, save_interval, save_states,
    train_engine, use_amp, world_size]
  paddle: [batch_bins, batch_count, batch_frames_in, batch_frames_inout, batch_frames_out, batch_size, checkpoint,
    decode, dev_manifest, dist_sampler, do_filter, global_grad_clip, keep_transcription_text, maxlen_in, maxlen_out,
    mean_std_filepath, minibatches, minlen_in, minlen_out, n_epoch, num_encs, num_workers, prefetch_factor,
    random_seed, shuffle_method, shuffle_size, sort_size, sortagrad, subsampling_factor, test_manifest,
    train_manifest, use_stream_data, use_streaming_data]

# In the network's sections, where the other library would refuse them. None changes a result.
in_the_network:
  wenet: [gradient_checkpointing, use_sdpa]
  paddle: [max_len, init_type]

inside:
  dataset_conf: [batch_conf, batch_size, batch_type, cycle, fbank_conf, feats_type, filter_conf, language_conf,
    list_shuffle, list_shuffle_conf, log_mel_spectrogram_conf, max_frames_in_batch, max_length, mfcc_conf, min_length,
    resample_conf, shuffle, shuffle_conf, singal_channel_conf, sort, sort_conf, speaker_conf, spec_aug, spec_aug_conf,
    spec_sub, spec_sub_conf, spec_trim, spec_trim_conf, speed_perturb, split_with_space, token_max_length,
    token_min_length]
  collate_conf: [feature_dither, feature_extraction_conf, spec_aug, spec_aug_conf, spec_sub, spec_sub_conf,
    speed_perturb, wav_distortion_conf]
  tokenizer_conf: [bpe_path, connect_symbol, is_multilingual, model_path, non_lang_syms_path, num_languages,
    seg_dict_path, special_tokens, split_with_space, symbol_table_path]
  cmvn_conf: [cmvn_file, is_json_cmvn]
