import torch


class FusedSDPA:
    @staticmethod
    def apply(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, *tuning):
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=True
        )


class RotaryPosEmbeddingHelperV2:
    @staticmethod
    def apply(states, cos, sin, position_ids):
        """states: [batch, heads, width, size]. cos and sin: [1, 1, positions, size]."""
        assert cos.shape[2] >= states.shape[2], "the real kernel is not known to take a table shorter than its query"
        cos, sin = (torch.nn.functional.embedding(position_ids, table[0, 0]).unsqueeze(1) for table in (cos, sin))
        first, second = states.chunk(2, -1)
        return states * cos + torch.cat((-second, first), -1) * sin


def fp8_fused_sdpa(*args, **kwargs):
    raise NotImplementedError("the stand-in has no FP8 flash attention")
