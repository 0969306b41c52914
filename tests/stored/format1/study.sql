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
INSERT INTO "study_user_attributes" VALUES(1,1,'repeat 0','{"number": 1, "finalists": [1, 2], "outcome": {"status": "ok", "figures": {"step_time_s": 0.07167953850057529, "step_time_spread_s": 0.012140504500166571, "tokens_per_s_per_device": 3571.4515656088574, "mfu": 0.030701122492757953, "peak_bytes": 6258824, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279934883117676, "time_s": 0.2284867789985583, "warmup": true, "peak_bytes": 5142060}, {"number": 2, "loss": 6.232397556304932, "grad_norm": 1.2027720212936401, "time_s": 0.10205586700067215, "warmup": true, "peak_bytes": 6258824}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5302997827529907, "time_s": 0.08382004300074186, "warmup": false, "peak_bytes": 6258824}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.13706111907959, "time_s": 0.05953903400040872, "warmup": false, "peak_bytes": 6258824}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}}');
INSERT INTO "study_user_attributes" VALUES(2,1,'repeat 1','{"number": 2, "finalists": [1, 2], "outcome": {"status": "ok", "figures": {"step_time_s": 0.11582605599960516, "step_time_spread_s": 0.0017802869997467496, "tokens_per_s_per_device": 2210.2108009347453, "mfu": 0.018999544383502306, "peak_bytes": 5421320, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279936075210571, "time_s": 0.25448754700119025, "warmup": true, "peak_bytes": 4862892}, {"number": 2, "loss": 6.232397794723511, "grad_norm": 1.2027721405029297, "time_s": 0.25268872899869166, "warmup": true, "peak_bytes": 5421320}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5303000211715698, "time_s": 0.11760634299935191, "warmup": false, "peak_bytes": 5421320}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.137061357498169, "time_s": 0.11404576899985841, "warmup": false, "peak_bytes": 5421320}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}}');
INSERT INTO "study_user_attributes" VALUES(3,1,'repeat 2','{"number": 0, "finalists": [0, 1, 2], "outcome": {"status": "ok", "figures": {"step_time_s": 0.12614349449995643, "step_time_spread_s": 0.0008176404999176157, "tokens_per_s_per_device": 2029.4348195664456, "mfu": 0.017445547235345395, "peak_bytes": 3802760, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.248388290405273, "grad_norm": 1.2279934883117676, "time_s": 0.4179943250001088, "warmup": true, "peak_bytes": 2685996}, {"number": 2, "loss": 6.23239803314209, "grad_norm": 1.2027720212936401, "time_s": 0.3970892460001778, "warmup": true, "peak_bytes": 3802760}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5302997827529907, "time_s": 0.12696113499987405, "warmup": false, "peak_bytes": 3802760}, {"number": 4, "loss": 6.131464004516602, "grad_norm": 3.13706111907959, "time_s": 0.12532585400003882, "warmup": false, "peak_bytes": 3802760}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}}');
INSERT INTO "study_user_attributes" VALUES(4,1,'repeat 3','{"number": 1, "finalists": [0, 1, 2], "outcome": {"status": "ok", "figures": {"step_time_s": 0.05489048800063756, "step_time_spread_s": 0.0017380479994244524, "tokens_per_s_per_device": 4663.831737058459, "mfu": 0.040091505320647924, "peak_bytes": 6258824, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279934883117676, "time_s": 0.16327476500009652, "warmup": true, "peak_bytes": 5142060}, {"number": 2, "loss": 6.232397556304932, "grad_norm": 1.2027720212936401, "time_s": 0.14398338600040006, "warmup": true, "peak_bytes": 6258824}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5302997827529907, "time_s": 0.05662853600006201, "warmup": false, "peak_bytes": 6258824}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.13706111907959, "time_s": 0.05315244000121311, "warmup": false, "peak_bytes": 6258824}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}}');
INSERT INTO "study_user_attributes" VALUES(5,1,'repeat 4','{"number": 2, "finalists": [0, 1, 2], "outcome": {"status": "ok", "figures": {"step_time_s": 0.09382546650067525, "step_time_spread_s": 0.004993691499294073, "tokens_per_s_per_device": 2728.470313527912, "mfu": 0.023454637358127965, "peak_bytes": 5421320, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279936075210571, "time_s": 0.2174785229999543, "warmup": true, "peak_bytes": 4862892}, {"number": 2, "loss": 6.232397794723511, "grad_norm": 1.2027721405029297, "time_s": 0.18088640099995246, "warmup": true, "peak_bytes": 5421320}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5303000211715698, "time_s": 0.08883177500138117, "warmup": false, "peak_bytes": 5421320}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.137061357498169, "time_s": 0.09881915799996932, "warmup": false, "peak_bytes": 5421320}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}}');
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
INSERT INTO "trial_params" VALUES(1,1,'tp',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2]}}');
INSERT INTO "trial_params" VALUES(2,1,'micro_batch',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(3,1,'sequence_parallel',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(4,1,'zero',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 1, 2, 3]}}');
INSERT INTO "trial_params" VALUES(5,1,'recompute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["full", "none", "selective"]}}');
INSERT INTO "trial_params" VALUES(6,2,'tp',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2]}}');
INSERT INTO "trial_params" VALUES(7,2,'micro_batch',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(8,2,'sequence_parallel',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(9,2,'zero',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 1, 2, 3]}}');
INSERT INTO "trial_params" VALUES(10,2,'recompute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["full", "none", "selective"]}}');
INSERT INTO "trial_params" VALUES(11,3,'tp',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2]}}');
INSERT INTO "trial_params" VALUES(12,3,'micro_batch',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [1, 2, 4, 8]}}');
INSERT INTO "trial_params" VALUES(13,3,'sequence_parallel',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [false, true]}}');
INSERT INTO "trial_params" VALUES(14,3,'zero',2.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 1, 2, 3]}}');
INSERT INTO "trial_params" VALUES(15,3,'recompute',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["full", "none", "selective"]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'constraints:headroom_gib','-0.05583340376615524');
INSERT INTO "trial_system_attributes" VALUES(2,2,'constraints:headroom_gib','-0.05354601591825485');
INSERT INTO "trial_system_attributes" VALUES(3,3,'constraints:headroom_gib','-0.05432600229978561');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'autotune','{"peak_bytes": 3802760.0, "speed": 1714.1782815964484, "noise": 0.02589160756219644, "oom": false}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'record','{"number": 0, "model": {"name": "tiny", "approximate": null, "layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 8, "ffn_hidden": 128, "vocab": 512, "gated_mlp": true, "activation": "silu", "norm": "rmsnorm", "norm_eps": 1e-05, "post_norms": false, "qk_norm": "none", "qkv_bias": false, "out_bias": false, "mlp_bias": false, "tied_embeddings": false, "learned_positions": null, "rope_theta": 10000.0, "attention_sinks": false, "sliding_window": null, "full_attention_layers": 0, "experts": 0, "experts_per_token": 0, "expert_ffn_hidden": 0, "shared_expert_ffn_hidden": 0, "dense_layers": 0, "kv_lora_rank": null, "q_lora_rank": null, "rope_head_dim": 0}, "recipe": {"tp": 1, "cp": 1, "pp": 1, "micro_batch": 1, "vpp": 1, "pp_schedule": "1f1b", "ep": 1, "sequence_parallel": false, "tp_overlap": false, "offload": "none", "zero": 0, "shard_group": null, "secondary_shard_group": null, "attention_kernel": "flash", "recompute": "none", "recompute_share": 1.0, "fused_norm": true, "fused_loss": false, "optimizer": "adamw", "optimizer_in_backward": false, "precision": "fp32", "scaling": null, "master_weights": true, "grad_dtype": "fp32", "compile": false}, "prediction": {"step_time_s": 0.0569818565317535, "tokens_per_s_per_device": 4492.658112277237, "peak_bytes": 3789824, "fit_probability": 1.0}, "outcome": {"status": "ok", "figures": {"step_time_s": 0.14934269250079524, "step_time_spread_s": 0.005216208499405184, "tokens_per_s_per_device": 1714.1782815964484, "mfu": 0.01473552039862147, "peak_bytes": 3802760, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.248388290405273, "grad_norm": 1.2279934883117676, "time_s": 0.4919853110004624, "warmup": true, "peak_bytes": 2685996}, {"number": 2, "loss": 6.23239803314209, "grad_norm": 1.2027720212936401, "time_s": 0.3936054849982611, "warmup": true, "peak_bytes": 3802760}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5302997827529907, "time_s": 0.15455890100020042, "warmup": false, "peak_bytes": 3802760}, {"number": 4, "loss": 6.131464004516602, "grad_norm": 3.13706111907959, "time_s": 0.14412648400139005, "warmup": false, "peak_bytes": 3802760}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}, "started_at_s": 1798210019.864779, "finished_at_s": 1798210023.8714132}');
INSERT INTO "trial_user_attributes" VALUES(3,2,'autotune','{"peak_bytes": 6258824.0, "speed": 3253.82766430484, "noise": 0.15710079842312685, "oom": false}');
INSERT INTO "trial_user_attributes" VALUES(4,2,'record','{"number": 1, "model": {"name": "tiny", "approximate": null, "layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 8, "ffn_hidden": 128, "vocab": 512, "gated_mlp": true, "activation": "silu", "norm": "rmsnorm", "norm_eps": 1e-05, "post_norms": false, "qk_norm": "none", "qkv_bias": false, "out_bias": false, "mlp_bias": false, "tied_embeddings": false, "learned_positions": null, "rope_theta": 10000.0, "attention_sinks": false, "sliding_window": null, "full_attention_layers": 0, "experts": 0, "experts_per_token": 0, "expert_ffn_hidden": 0, "shared_expert_ffn_hidden": 0, "dense_layers": 0, "kv_lora_rank": null, "q_lora_rank": null, "rope_head_dim": 0}, "recipe": {"tp": 1, "cp": 1, "pp": 1, "micro_batch": 4, "vpp": 1, "pp_schedule": "1f1b", "ep": 1, "sequence_parallel": false, "tp_overlap": false, "offload": "none", "zero": 0, "shard_group": null, "secondary_shard_group": null, "attention_kernel": "flash", "recompute": "none", "recompute_share": 1.0, "fused_norm": true, "fused_loss": false, "optimizer": "adamw", "optimizer_in_backward": false, "precision": "fp32", "scaling": null, "master_weights": true, "grad_dtype": "fp32", "compile": false}, "prediction": {"step_time_s": 0.05470281289027418, "tokens_per_s_per_device": 4679.8324706537205, "peak_bytes": 6252764, "fit_probability": 1.0}, "outcome": {"status": "ok", "figures": {"step_time_s": 0.07867657000042527, "step_time_spread_s": 0.016673844999786525, "tokens_per_s_per_device": 3253.82766430484, "mfu": 0.027970745187781147, "peak_bytes": 6258824, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279934883117676, "time_s": 0.22352527200018812, "warmup": true, "peak_bytes": 5142060}, {"number": 2, "loss": 6.232397556304932, "grad_norm": 1.2027720212936401, "time_s": 0.15267927199965925, "warmup": true, "peak_bytes": 6258824}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5302997827529907, "time_s": 0.0953504150002118, "warmup": false, "peak_bytes": 6258824}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.13706111907959, "time_s": 0.06200272500063875, "warmup": false, "peak_bytes": 6258824}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}, "started_at_s": 1798210024.0720515, "finished_at_s": 1798210024.885953}');
INSERT INTO "trial_user_attributes" VALUES(5,3,'autotune','{"peak_bytes": 5421320.0, "speed": 3806.5679981851654, "noise": 0.0252727218447135, "oom": false}');
INSERT INTO "trial_user_attributes" VALUES(6,3,'record','{"number": 2, "model": {"name": "tiny", "approximate": null, "layers": 2, "hidden": 64, "heads": 8, "kv_heads": 4, "head_dim": 8, "ffn_hidden": 128, "vocab": 512, "gated_mlp": true, "activation": "silu", "norm": "rmsnorm", "norm_eps": 1e-05, "post_norms": false, "qk_norm": "none", "qkv_bias": false, "out_bias": false, "mlp_bias": false, "tied_embeddings": false, "learned_positions": null, "rope_theta": 10000.0, "attention_sinks": false, "sliding_window": null, "full_attention_layers": 0, "experts": 0, "experts_per_token": 0, "expert_ffn_hidden": 0, "shared_expert_ffn_hidden": 0, "dense_layers": 0, "kv_lora_rank": null, "q_lora_rank": null, "rope_head_dim": 0}, "recipe": {"tp": 1, "cp": 1, "pp": 1, "micro_batch": 4, "vpp": 1, "pp_schedule": "1f1b", "ep": 1, "sequence_parallel": false, "tp_overlap": false, "offload": "none", "zero": 2, "shard_group": null, "secondary_shard_group": null, "attention_kernel": "flash", "recompute": "none", "recompute_share": 1.0, "fused_norm": true, "fused_loss": false, "optimizer": "adamw", "optimizer_in_backward": false, "precision": "fp32", "scaling": null, "master_weights": true, "grad_dtype": "fp32", "compile": false}, "prediction": {"step_time_s": 0.07221034883926099, "tokens_per_s_per_device": 3545.198217638467, "peak_bytes": 5419398, "fit_probability": 1.0}, "outcome": {"status": "ok", "figures": {"step_time_s": 0.06725218099927588, "step_time_spread_s": 0.0022928220005269395, "tokens_per_s_per_device": 3806.5679981851654, "mfu": 0.032722244231071354, "peak_bytes": 5421320, "time_evidence": "measured", "memory_evidence": "measured"}, "steps": [{"number": 1, "loss": 6.2483885288238525, "grad_norm": 1.2279936075210571, "time_s": 0.22116521399948397, "warmup": true, "peak_bytes": 4862892}, {"number": 2, "loss": 6.232397794723511, "grad_norm": 1.2027721405029297, "time_s": 0.19686347599963483, "warmup": true, "peak_bytes": 5421320}, {"number": 3, "loss": 6.200174808502197, "grad_norm": 1.5303000211715698, "time_s": 0.06495935899874894, "warmup": false, "peak_bytes": 5421320}, {"number": 4, "loss": 6.13146448135376, "grad_norm": 3.137061357498169, "time_s": 0.06954500299980282, "warmup": false, "peak_bytes": 5421320}], "device_name": "CPU (AVX2)", "message": "", "traceback": ""}, "started_at_s": 1798210025.0227313, "finished_at_s": 1798210025.889756}');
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
INSERT INTO "trial_values" VALUES(1,1,0,1.71417828159644841439e+03,'FINITE');
INSERT INTO "trial_values" VALUES(2,2,0,3253.82766430484,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,3.80656799818516537927e+03,'FINITE');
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
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-25 14:46:59.753080','2026-12-25 14:47:03.912515');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-25 14:47:04.036383','2026-12-25 14:47:04.908392');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-25 14:47:04.992512','2026-12-25 14:47:05.923808');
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
