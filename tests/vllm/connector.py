"""A KV connector that moves nothing, and writes down which layers it is asked to load and to save."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class Recorder(KVConnectorBase_V1):
    def _record(self, *words):
        with open(self._kv_transfer_config.kv_connector_extra_config["log"], "a", encoding="utf-8") as log:
            print(*words, file=log)

    def wait_for_layer_load(self, layer_name):
        self._record("load", layer_name)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **others):
        self._record("save", layer_name)

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return KVConnectorMetadata()

    def start_load_kv(self, *arguments, **others):
        pass

    wait_for_save = update_state_after_alloc = start_load_kv
