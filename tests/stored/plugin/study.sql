BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'sweep');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'technique',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [null, "halved"]}}');
INSERT INTO "trial_params" VALUES(2,1,'micro_batch',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 4]}}');
INSERT INTO "trial_params" VALUES(3,2,'technique',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [null, "halved"]}}');
INSERT INTO "trial_params" VALUES(4,2,'micro_batch',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 4]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'constraints:headroom_gib','-10.4490234375');
INSERT INTO "trial_system_attributes" VALUES(2,2,'constraints:headroom_gib','-10.4490234375');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'autotune','{"peak_bytes": 1048576.0, "speed": 4096.0, "noise": 0.01, "oom": false}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'record','{"number": 0, "model": {"name": "tiny", "approximate": null, "architecture": null, "profile": null, "trust_remote_code": false, "layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 8, "ffn_hidden": 128, "vocab": 512, "layer_pattern": null, "mtp_layers": 0, "dropout": 0.0, "gated_mlp": true, "activation": "silu", "norm": "rmsnorm", "norm_eps": 1e-05, "pre_norms": true, "post_norms": false, "qk_norm": "none", "qkv_bias": false, "out_bias": false, "mlp_bias": false, "tied_embeddings": false, "learned_positions": null, "rope_theta": 10000.0, "rope_share": 1.0, "v_head_dim": null, "attention_gate": false, "attention_sinks": false, "sliding_window": null, "full_attention_layers": 0, "experts": 0, "experts_per_token": 0, "expert_ffn_hidden": 0, "shared_expert_ffn_hidden": 0, "shared_expert_gate": false, "moe_latent": null, "dense_layers": 0, "router": "softmax", "normalized_routing": true, "routing_scale": 1.0, "expert_groups": 1, "expert_groups_per_token": 1, "kv_lora_rank": null, "q_lora_rank": null, "rope_head_dim": 0, "index_topk": null, "index_heads": 0, "index_head_dim": 0, "mamba_heads": 0, "mamba_head_dim": 0, "mamba_state": 0, "mamba_groups": 0, "delta_key_heads": 0, "delta_value_heads": 0, "delta_key_dim": 0, "delta_value_dim": 0, "conv_kernel": 4}, "recipe": {"technique": null, "tp": 1, "cp": 1, "pp": 1, "stage_devices": null, "micro_batch": 1, "vpp": 1, "pp_schedule": "1f1b", "stage_layers": null, "ep": 1, "expert_tp": null, "expert_kernel": "grouped", "moe_dispatcher": "alltoall", "sequence_parallel": false, "tp_overlap": false, "sharding_backend": null, "offload": "none", "zero": 0, "offload_share": 1.0, "shard_group": null, "secondary_shard_group": null, "sync_each_batch": true, "sharded_loading": true, "dp_overlap": true, "attention_kernel": "flash", "recompute_modules": null, "recompute": "none", "recompute_share": 1.0, "stage_recompute": null, "fused_norm": true, "loss_kernel": null, "fused_loss": false, "optimizer": "adamw", "balanced_muon": false, "optimizer_in_backward": false, "precision": "bf16", "scaling": null, "bf16_last_layers": 0, "fp8_param_gather": false, "master_weights": true, "grad_dtype": "fp32", "collective_dtype": null, "optimizer_state_dtype": "fp32", "precision_aware_optimizer": false, "compile": false, "moe_overlap": false, "cuda_graphs": false, "token_rounding": false, "extra": []}, "prediction": {"step_time_s": 0.08188964033939394, "tokens_per_s_per_device": 6252.317117012622, "peak_bytes": 3166720, "fit_probability": 1.0}, "outcome": {"status": "ok", "figures": {"step_time_s": 0.125, "step_time_spread_s": 0.0, "tokens_per_s_per_device": 4096.0, "mfu": 0.00301989888, "peak_bytes": 1048576, "time_evidence": "measured", "memory_evidence": "measured", "host_bytes": 0, "disk_bytes": 0}, "steps": [{"number": 1, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.125, "warmup": true, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 2, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.125, "warmup": true, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 3, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.125, "warmup": false, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 4, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.125, "warmup": false, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}], "device_name": "stand-in", "message": "", "traceback": "", "probes": [], "of_host": false, "of_machine": false, "trainer": "full", "trace": null, "needed_bytes": null, "needed_evidence": null, "device_s": 0.03419667099660728, "launched": null, "rank_logs": null}, "started_at_s": 1798892310.9358013, "finished_at_s": 1798892311.0060055, "gate": null, "timeout_s": null}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'autotune','{"peak_bytes": 1048576.0, "speed": 16384.0, "noise": 0.01, "oom": false}');
INSERT INTO "trial_user_attributes" VALUES(4,2,'record','{"number": 1, "model": {"name": "tiny", "approximate": null, "architecture": null, "profile": null, "trust_remote_code": false, "layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 8, "ffn_hidden": 128, "vocab": 512, "layer_pattern": null, "mtp_layers": 0, "dropout": 0.0, "gated_mlp": true, "activation": "silu", "norm": "rmsnorm", "norm_eps": 1e-05, "pre_norms": true, "post_norms": false, "qk_norm": "none", "qkv_bias": false, "out_bias": false, "mlp_bias": false, "tied_embeddings": false, "learned_positions": null, "rope_theta": 10000.0, "rope_share": 1.0, "v_head_dim": null, "attention_gate": false, "attention_sinks": false, "sliding_window": null, "full_attention_layers": 0, "experts": 0, "experts_per_token": 0, "expert_ffn_hidden": 0, "shared_expert_ffn_hidden": 0, "shared_expert_gate": false, "moe_latent": null, "dense_layers": 0, "router": "softmax", "normalized_routing": true, "routing_scale": 1.0, "expert_groups": 1, "expert_groups_per_token": 1, "kv_lora_rank": null, "q_lora_rank": null, "rope_head_dim": 0, "index_topk": null, "index_heads": 0, "index_head_dim": 0, "mamba_heads": 0, "mamba_head_dim": 0, "mamba_state": 0, "mamba_groups": 0, "delta_key_heads": 0, "delta_value_heads": 0, "delta_key_dim": 0, "delta_value_dim": 0, "conv_kernel": 4}, "recipe": {"technique": "halved", "tp": 1, "cp": 1, "pp": 1, "stage_devices": null, "micro_batch": 4, "vpp": 1, "pp_schedule": "1f1b", "stage_layers": null, "ep": 1, "expert_tp": null, "expert_kernel": "grouped", "moe_dispatcher": "alltoall", "sequence_parallel": false, "tp_overlap": false, "sharding_backend": null, "offload": "none", "zero": 0, "offload_share": 1.0, "shard_group": null, "secondary_shard_group": null, "sync_each_batch": true, "sharded_loading": true, "dp_overlap": true, "attention_kernel": "flash", "recompute_modules": null, "recompute": "none", "recompute_share": 1.0, "stage_recompute": null, "fused_norm": true, "loss_kernel": null, "fused_loss": false, "optimizer": "adamw", "balanced_muon": false, "optimizer_in_backward": false, "precision": "bf16", "scaling": null, "bf16_last_layers": 0, "fp8_param_gather": false, "master_weights": true, "grad_dtype": "fp32", "collective_dtype": null, "optimizer_state_dtype": "fp32", "precision_aware_optimizer": false, "compile": false, "moe_overlap": false, "cuda_graphs": false, "token_rounding": false, "extra": []}, "prediction": {"step_time_s": 0.04080005816928981, "tokens_per_s_per_device": 12549.001716506918, "peak_bytes": 5119585, "fit_probability": 1.0}, "outcome": {"status": "ok", "figures": {"step_time_s": 0.03125, "step_time_spread_s": 0.0, "tokens_per_s_per_device": 16384.0, "mfu": 0.01207959552, "peak_bytes": 1048576, "time_evidence": "measured", "memory_evidence": "measured", "host_bytes": 0, "disk_bytes": 0}, "steps": [{"number": 1, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.03125, "warmup": true, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 2, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.03125, "warmup": true, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 3, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.03125, "warmup": false, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}, {"number": 4, "loss": 1.0, "grad_norm": 1.0, "time_s": 0.03125, "warmup": false, "peak_bytes": 1048576, "host_bytes": 0, "disk_bytes": 0}], "device_name": "stand-in", "message": "", "traceback": "", "probes": [], "of_host": false, "of_machine": false, "trainer": "full", "trace": null, "needed_bytes": null, "needed_evidence": null, "device_s": 0.015970191998349037, "launched": null, "rank_logs": null}, "started_at_s": 1798892311.5475733, "finished_at_s": 1798892311.5827923, "gate": null, "timeout_s": null}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,4096.0,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,16384.0,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2027-01-02 12:18:30.795549','2027-01-02 12:18:31.120389');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2027-01-02 12:18:31.440962','2027-01-02 12:18:31.697083');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
