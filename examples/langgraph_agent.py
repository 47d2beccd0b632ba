"""Give a LangGraph agent an execute tool and an undo tool. Needs: pip install langgraph 'undodb[sqlalchemy]'

With an argument such as anthropic:MODEL it uses that model, through the package langchain. Without one, a
scripted model plays an agent that forgets a WHERE clause, sees the row count, and takes the change back.
"""

import json
import os
import sys

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy import create_engine, func, select
from sqlalchemy.exc import DBAPIError

from undodb.sqlalchemy import actions

engine = create_engine(
    "postgresql+undodb://?actor=shop-agent", connect_args=conninfo_to_dict(os.environ["UNDODB_DSN"])
)


@tool
def execute(sql: str) -> str:
    """Run SQL on the shop's Postgres database. A change returns its row count, and a handle for undo."""
    with engine.begin() as conn:
        # Not text(), which would take a colon in the model's SQL for a parameter.
        result = conn.exec_driver_sql(sql, execution_options={"no_parameters": True})
        answer = {"rows": [list(row) for row in result.fetchmany(50)]} if result.returns_rows else {}
    for action in actions(conn):
        answer |= {"changed": action.rows, "tier": action.tier, "handle": action.handle}
    return json.dumps(answer, default=str)


@tool
def undo(handle: str) -> str:
    """Take back the change that has this handle."""
    with engine.begin() as conn:
        return json.dumps(conn.scalar(select(func.undodb.undo(handle))))


def explain(error: DBAPIError) -> str:
    """undodb's refusals say what to do next, so the model gets them as they are."""
    return str(error.orig)


def build_agent(model: BaseChatModel):
    tools = [execute, undo]
    with_tools = model.bind_tools(tools)
    graph = StateGraph(MessagesState)
    graph.add_node("model", lambda state: {"messages": [with_tools.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode(tools, handle_tool_errors=explain))
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", tools_condition)
    graph.add_edge("tools", "model")
    return graph.compile()


class ScriptedModel(BaseChatModel):
    """Stands in for a real model, so that the example needs no key and no network."""

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **options) -> ChatResult:
        def call(text, name, **args):
            return AIMessage(text, tool_calls=[{"name": name, "args": args, "id": f"call-{len(messages)}"}])

        match sum(message.type == "tool" for message in messages):
            case 0:
                reply = call("Renaming.", "execute", sql="UPDATE products SET name = 'Mug'")
            case 1:
                done = json.loads(messages[-1].content)
                reply = call(f"That changed {done['changed']} rows, not 1.", "undo", handle=done["handle"])
            case 2:
                reply = call("Again.", "execute", sql="UPDATE products SET name = 'Mug' WHERE id = 7")
            case 3:
                reply = call("Now the page views.", "execute", sql="DELETE FROM page_views")
            case _:
                reply = AIMessage("The cup is now a mug. Clearing the page views needs your approval.")
        return ChatResult(generations=[ChatGeneration(message=reply)])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from langchain.chat_models import init_chat_model

        chat_model = init_chat_model(sys.argv[1])
    else:
        chat_model = ScriptedModel()
    request = "Rename product 7 to Mug, and clear the table page_views."
    for message in build_agent(chat_model).invoke({"messages": [("user", request)]})["messages"]:
        print(f"{message.type}: {message.text}")
    engine.dispose()
