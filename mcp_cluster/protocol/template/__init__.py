"""RFC 6570 templates at level 4, in both directions."""

from mcp_cluster.protocol.template.syntax import TemplateError
from mcp_cluster.protocol.template.template import Matcher, Template

__all__ = ["Matcher", "Template", "TemplateError"]
