"""What is known about the functions of Postgres 14 to 18 and its common extensions, by name."""

import re
from collections.abc import Callable


def _any_of(names: str) -> Callable[[str], object]:
    """A matcher for names separated by white space, in which `*` stands for any text."""
    exact = {name for name in names.split() if "*" not in name}
    # Only these go into a pattern, since compiling one of all the names would slow every start.
    patterns = [name.replace("*", ".*") for name in names.split() if "*" in name]
    return lambda name: name in exact or (patterns and re.fullmatch("|".join(patterns), name))


_ESCAPES = {
    "sets a sequence, which a rollback does not take back": _any_of("setval"),
    "works through another connection, which a rollback does not reach": _any_of(
        "dblink dblink_* master_run_on_worker"
    ),
    "signals or controls the server's processes": _any_of(
        """pg_terminate_backend pg_cancel_backend pg_reload_conf pg_rotate_logfile* pg_logfile_rotate
        pg_log_backend_memory_contexts pg_promote pg_wal_replay_pause pg_wal_replay_resume autoprewarm_*"""
    ),
    "discards or overwrites statistics": _any_of(
        """pg_stat_reset* pg_stat_statements_reset pg_restore_relation_stats pg_restore_attribute_stats
        pg_clear_relation_stats pg_clear_attribute_stats"""
    ),
    "reaches the server's files": _any_of(
        """lo_export lo_import pg_read_file* pg_read_binary_file pg_stat_file pg_ls_dir pg_file_write
        pg_file_rename pg_file_unlink pg_file_sync"""
    ),
    "changes large objects, which undodb does not record": _any_of(
        "lo_creat lo_create lo_from_bytea lo_put lo_truncate lo_truncate64 lo_unlink lowrite"
    ),
    "changes the state of replication or backups": _any_of(
        """pg_create_*_replication_slot pg_copy_*_replication_slot pg_drop_replication_slot
        pg_replication_slot_advance pg_sync_replication_slots pg_logical_slot_get_* pg_logical_emit_message
        pg_replication_origin_advance pg_replication_origin_create pg_replication_origin_drop
        pg_replication_origin_*_reset pg_replication_origin_session_setup pg_replication_origin_xact_setup
        pg_backup_start pg_backup_stop pg_start_backup pg_stop_backup pg_switch_wal pg_create_restore_point
        pg_log_standby_snapshot"""
    ),
    "changes storage or the catalog directly": _any_of(
        """heap_force_kill heap_force_freeze pg_truncate_visibility_map pg_import_system_collations
        pg_nextoid binary_upgrade_*"""
    ),
}
_RUNS_TEXT = "runs SQL that is given to it as text, so its effects cannot be known beforehand"
_VOLATILE_RUNNER = _any_of("query_to_xml* ts_stat ts_rewrite")
_STABLE_RUNNER = _any_of(
    """crosstab crosstab2 crosstab3 crosstab4 connectby xpath_table table_to_xml table_to_xml_and_xmlschema
    schema_to_xml schema_to_xml_and_xmlschema database_to_xml database_to_xml_and_xmlschema"""
)
_ESCAPES[_RUNS_TEXT] = lambda name: _VOLATILE_RUNNER(name) or _STABLE_RUNNER(name)

# Which of their arguments are queries.
QUERY_ARGUMENTS = {
    **dict.fromkeys(("query_to_xml", "query_to_xmlschema", "query_to_xml_and_xmlschema", "ts_stat"), (0,)),
    **dict.fromkeys(("crosstab", "crosstab2", "crosstab3", "crosstab4"), (0, 1)),
    "ts_rewrite": (1,),
}

_HARMLESS = _any_of(
    " ".join(
        (
            # Values
            """random random_normal setseed array_sample array_shuffle normal_rand clock_timestamp timeofday
            gen_random_uuid uuidv4 uuidv7 uuid_generate_v1 uuid_generate_v1mc uuid_generate_v4
            gen_random_bytes gen_salt pgp_pub_encrypt pgp_pub_encrypt_bytea pgp_sym_encrypt
            pgp_sym_encrypt_bytea fips_mode nextval currval lastval int_agg_state int_agg_final_array""",
            # The session
            """set_config set_limit current_query currtid2 pg_notify pg_sleep pg_sleep_for pg_sleep_until
            pg_advisory_lock pg_advisory_lock_shared pg_advisory_unlock pg_advisory_unlock_all
            pg_advisory_unlock_shared pg_advisory_xact_lock pg_advisory_xact_lock_shared
            pg_try_advisory_lock pg_try_advisory_lock_shared pg_try_advisory_xact_lock
            pg_try_advisory_xact_lock_shared pg_export_snapshot cursor_to_xml cursor_to_xmlschema
            postgres_fdw_get_connections ssl_cipher ssl_client_cert_present ssl_client_dn
            ssl_client_dn_field ssl_client_serial ssl_extension_info ssl_is_used ssl_issuer_dn
            ssl_issuer_field ssl_version""",
            # Readers of large objects
            "lo_open lo_close lo_get loread lo_lseek lo_lseek64 lo_tell lo_tell64",
            # Readers of sizes, statistics and the server's state
            """pg_database_size pg_indexes_size pg_relation_size pg_table_size pg_tablespace_size
            pg_total_relation_size pg_stat_get_* pg_stat_clear_snapshot pg_stat_force_next_flush
            pg_stat_have_stats pg_stat_statements pg_stat_statements_info pg_lock_status pg_blocking_pids
            pg_safe_snapshot_blocking_pids pg_isolation_test_session_is_blocked pg_prepared_xact
            pg_xact_status txid_status pg_xact_commit_timestamp pg_xact_commit_timestamp_origin
            pg_last_committed_xact pg_get_multixact_members pg_partition_tree pg_partition_ancestors
            pg_sequence_last_value pg_get_sequence_data pg_notification_queue_usage
            pg_collation_actual_version pg_database_collation_actual_version pg_control_checkpoint
            pg_control_init pg_control_recovery pg_control_system pg_current_logfile pg_current_wal_lsn
            pg_current_wal_flush_lsn pg_current_wal_insert_lsn pg_last_wal_receive_lsn
            pg_last_wal_replay_lsn pg_last_xact_replay_timestamp pg_is_in_recovery pg_is_in_backup
            pg_is_wal_replay_paused pg_get_wal_replay_pause_state pg_get_wal_resource_managers
            pg_get_wal_summarizer_state pg_available_wal_summaries pg_wal_summary_contents
            pg_get_backend_memory_contexts pg_get_shmem_allocations pg_get_shmem_allocations_numa
            pg_ls_waldir pg_ls_logdir pg_ls_tmpdir pg_ls_archive_statusdir
            pg_numa_available pg_get_aios pg_get_loaded_modules pg_get_wait_events pg_jit_available
            pg_hba_file_rules pg_ident_file_mappings pg_show_all_file_settings
            pg_show_replication_origin_status pg_replication_origin_progress
            pg_replication_origin_session_progress pg_replication_origin_session_is_setup""",
            # Inspection, and upkeep that leaves the data as it is
            """amvalidate bt_index_check bt_index_parent_check gin_index_check verify_heapam
            pg_buffercache_pages pg_buffercache_numa_pages pg_buffercache_summary
            pg_buffercache_usage_counts pg_freespace pg_prewarm pg_check_frozen pg_check_visible
            pg_visibility pg_visibility_map pg_visibility_map_summary pgrowlocks pg_relpages pgstatginindex
            pgstathashindex pgstatindex pgstattuple pgstattuple_approx brin_summarize_new_values
            brin_summarize_range brin_desummarize_range gin_clean_pending_list""",
            # Sampling methods and other handlers
            """system bernoulli system_rows system_time bthandler hashhandler gisthandler ginhandler
            spghandler brinhandler blhandler heap_tableam_handler dsnowball_init dsnowball_lexize
            dintdict_init dintdict_lexize dxsyn_init dxsyn_lexize unaccent_init unaccent_lexize""",
            # Trigger functions whose writes, if any, are ordinary ones that get recorded
            """RI_FKey_* unique_key_recheck suppress_redundant_updates_trigger tsvector_update_trigger
            tsvector_update_trigger_column moddatetime autoinc insert_username check_primary_key
            check_foreign_key triggered_change_notification repack_trigger""",
        )
    )
)


def harmless_builtin(name: str) -> bool:
    """Whether a volatile C or internal function of this name is known to need no undoing."""
    return bool(_HARMLESS(name))


def is_escaping(name: str) -> bool:
    return any(matches(name) for matches in _ESCAPES.values())


def escapes_when_planned(name: str) -> bool:
    """Whether it escapes although it is declared stable, so that the planner may run it."""
    return bool(_STABLE_RUNNER(name)) or name == "master_run_on_worker"  # Citus's


def escape_reason(name: str) -> str:
    """Why a call of this function cannot be taken back, in plain words."""
    effect = next((effect for effect, matches in _ESCAPES.items() if matches(name)), None)
    return f"{name}() {effect or 'may have effects that a rollback does not take back'}"
